"""One variant may need a module that the others do not."""

from support import run_all


def test_only_the_variant_that_lacks_a_module_is_skipped():
    variants = {"plain": None, "met": {"requires": "json"}, "unmet": {"requires": ["json", "no_such_module"]}}
    results = run_all(op="torch.abs", inputs={"x": [3]}, variants=variants)
    assert [(result.status, result.kind) for result in results] == [("passed", None)] * 2 + [("skipped", "module")]


def test_a_variant_also_needs_the_modules_of_its_case():
    (result,) = run_all(op="torch.abs", inputs={"x": [3]}, requires="absent", variants={"v": {"requires": "json"}})
    assert result.reason.startswith("requires absent")


def test_an_argument_with_a_like_name_stays_an_argument():
    variants = {"v": {"required": True}}
    (result,) = run_all(op=lambda x, required: x.abs(), reference="torch.abs", inputs={"x": [3]}, variants=variants)
    assert result.status == "passed"
