"""The words that the reports use, as they explain them."""

GLOSSARY = {
    "reference": "The function that says what is right. It runs in float64 on the same rounded inputs. Without one, "
    "the kernel (in messages, the subject) is compared with itself in float64.",
    "sample": "One set of inputs: its sizes, its kind of values and its layout.",
    "kind of values": "normal is standard normal, and positive is uniform in [0, 1). offset is normal plus 100 (1000 "
    "in fp32), tiny is normal times 0.001, and large is normal times 200. wide has magnitudes from 0.0001 to 100. "
    "constant repeats one value, zeros has some zeros, and sparse has little else. spiked has one large value in each "
    "line, and exact has small whole numbers.",
    "tolerance": "How far a correct kernel may be off at one element. It is derived from the reference's steps. It is "
    "a bound on the error of the arithmetic, plus the last rounding to the output's dtype.",
    "error / tolerance": "For a failure, how many times its limit the worst error is. For a pass, the share that the "
    "worst error takes once the last rounding is taken off both, since even a perfect kernel has that.",
    "catches": "The smallest systematic error, the same factor in every element, that would have failed. It is also "
    "called the resolution.",
    "explained by": "The least rounding that accounts for the errors, also called the grade. Full-precision steps "
    "(intermediates: fp32) round only the result. 16-bit steps (intermediates: low) round on the way too, though "
    "never an accumulator.",
    "too loose": "The share of elements whose tolerance is over a tenth of their size, also called unverified. A wrong "
    "one could pass alone, so in 16 bits they are also judged together.",
    "weak": "A pass that shows little: it had no separate reference, or most of an output is too loose, or it catches "
    "only errors of over 5%.",
    "largest error": "On normal and positive inputs. Like the errors in the plots, it is relative to the element, or "
    "to the output's rms if that is more.",
    "this run needed": "A smaller rtol and atol that just cover this run's errors. It is blank if there is none.",
    "ulp": "The gap between two neighbouring values of a dtype. A correctly rounded value is within half an ulp.",
    "known": "It failed in a way that its case lists and accepts.",
    "inconclusive": "Nothing was found wrong, but a wrong kernel could have done as well.",
}
