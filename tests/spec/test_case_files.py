"""Reading what people type, and refusing the rest with file, line, key and fix."""

import math

import pytest
from support import write

import harness
from harness.plan.planning import plan
from harness.spec.load import load
from harness.spec.option_text import parse_options
from harness.spec.options import Options

PLAIN = "gelu:\n  op: torch.nn.functional.gelu\n  description: précision\n  inputs:\n    x: [B, D]\n"
HEAD = "c:\n  op: torch.abs\n  inputs: {x: [N]}\n"


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(content, name="c.yaml", max_memory=Options.max_memory):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load([name], max_memory)

    return read


@pytest.fixture
def errors(read):
    def errors(content):
        with pytest.raises(harness.CaseError) as caught:
            read(content)
        return str(caught.value).splitlines()

    return errors


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.encode("utf-8-sig"),
        PLAIN.replace("\n", "\r\n").encode("utf-16"),
        PLAIN.encode("utf-16-be"),
        PLAIN.encode("utf-32"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace("  ", "\t"),
        PLAIN.replace(": ", ":\t").replace("\n", "\t# note\n"),
        PLAIN.replace("  ", "\N{NO-BREAK SPACE}" * 2),
        "---\n" + PLAIN + "...\n",
        PLAIN.replace("\n    x: [B, D]", " {x:[B, D]}"),
        PLAIN.replace("[B, D]", "{shape: [B, D]}"),
    ],
)
def test_files_as_people_save_them(read, content):
    assert read(content, "c.YML")[0].model_dump() == read(PLAIN)[0].model_dump()


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("1e-3", 1e-3),
        ("1E+3", 1000.0),
        ("2**15", 32768),
        ("2**-10", 2**-10),
        ("1/8", 0.125),
        ("1_000", 1000),
        ("010", 10),
        ("inf", math.inf),
        ("-.inf", -math.inf),
        ("float('-inf')", -math.inf),
        ("None", None),
        ("none", "none"),
        ("True", True),
        ("'1e-3'", "1e-3"),
        ("'no'", "no"),
        ("(0.9, 0.999)", (0.9, 0.999)),
        ("(0.9,0.999)", (0.9, 0.999)),
        ("(3,)", (3,)),
        ("((1, 2), (3, None))", ((1, 2), (3, None))),
        ("[(1, 2), 3]", [(1, 2), 3]),
        ("{eps:1e-6}", {"eps": 1e-6}),
        ("{betas:(0.9, 0.99), eps:1e-6}", {"betas": (0.9, 0.99), "eps": 1e-6}),
    ],
)
@pytest.mark.parametrize("form", ["  args: {{a: {}, z: 1}}\n", "  args:\n    a: {}\n    z: 1\n"])
def test_values_as_people_type_them(read, form, typed, value):
    args = read(HEAD + form.format(typed))[0].args
    assert repr(args) == repr({"a": value, "z": 1})


def test_prose_and_versions_stay_as_typed(read):
    (case,) = read(HEAD + "  description: 1/2\n  known: [{reason: 2026-12-25, torch: 2.10}]\n  backward: no\n")
    assert (case.description, case.known[0].reason, case.known[0].torch) == ("1/2", "2026-12-25", "==2.10.*")
    assert case.backward is False


def test_anchors_and_merges(read):
    first, second = read("a: &a\n  op: torch.abs\n  inputs: {x: [N]}\nb:\n  <<: *a\n  op: torch.neg\n")
    assert (second.op, second.inputs) == ("torch.neg", first.inputs)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("dtypes: [bf61]", "c.dtypes[0]: unknown dtype 'bf61'; did you mean 'bf16'?"),
        ("tolerence: exact", "c.tolerence: unknown key 'tolerence'; did you mean 'tolerance'?"),
        ("tolerance: exactly", "did you mean 'exact'?"),
        ("tolerance: {rtoll: 1}", "c.tolerance.rtoll: unknown key 'rtoll'; did you mean 'rtol'?"),
        ("tolerance: {bf61: exact}", "did you mean 'bf16'?"),
        ("tolerance: {rtol: -1}", "greater than or equal to 0"),
        ("tolerance: 1e-3", "say what 0.001 is"),
        ("op: torch.neg", "c.op: duplicate key 'op'; it is also on line 2"),
        ("devices: gpu", "did you mean 'cuda'?"),
        ("devices: [cuda:0, cuda:1]", "one device of each type"),
        ("dtypes: []", "this is empty"),
        ("values: nromal", "did you mean 'normal'?"),
        ("args: {dim: $M}", "c.args.dim: unknown name 'M'"),
        ("args: {fused: no}", "c.args.fused: no is ambiguous"),
        ("args: {n: 2^15}", "write 2^15 as 2**15"),
        ("args: {n: 9**9**9}", "too large"),
        ("args: {eps: 0,001}", "'001' has no value"),
        ("args: !!python/object/apply:os.getcwd []", "a case file is plain data"),
        ("where: __import__('os').getcwd()", "is not allowed here"),
        ("where: [N < 0]", "no sizes meet these conditions"),
        ("sweep: {n: [3, 4]}", "nothing uses 'n'; did you mean 'N'?"),
        ("variants: {a: {reference: torch.abs}}", "all variants share this"),
        ("examples: [{inputs: {x: 1}, expect: 5, rtol: 10}]", "less than 1"),
        ("mutates: y", "unknown input 'y'"),
        ("call: [xx]", "did you mean 'x'?"),
        ("steps: 3", "only for a case with optimizer"),
        ("optimizer: torch.optim.SGD", "only one of op, optimizer and module"),
        ("reference: missing.py:f", "there is no file 'missing.py'"),
        ("known: [{dtype: fp16}]", "c.known[0].reason: this key is required"),
        ("known: [{reason: r, variant: fused}]", "unknown variant 'fused'"),
        ("known: [{reason: r, where: M > 1}]", "unknown name 'M'"),
        ("variants: {a: {intermediate: low}}", "did you mean 'intermediates'?"),
        ("variants: {../up: {}}", "may hold only A-Z"),
        ("sweep: {N: {mx: 3}}", "did you mean 'max'?"),
        ("examples: [{inputs: {x: [[1], [1, 2]]}, expect: 1}]", "lists of numbers of one length"),
        ("examples: [{inputs: {x: 1}}]", "either expect or raises"),
    ],
)
def test_a_mistake_is_named_with_its_line(errors, line, message):
    found = errors(f"{HEAD}  {line}\n")
    assert found[0].startswith("c.yaml:4: ")
    assert message in found[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no case"),
        ("op: torch.abs\ninputs: {x: [N]}\n", "under a case name"),
        (PLAIN.encode("cp1252"), "c.yaml:3: byte 0xe9 is not valid UTF-8"),
        (HEAD + "\targs: {}\n", "c.yaml:4: this line is indented with a tab"),
        (HEAD + "  args: {a: [1}\n", "c.yaml:4: not valid YAML"),
        (HEAD + "  args: {a: \x07}\n", "c.yaml:4: character U+0007"),
        (HEAD + "---\n" + HEAD, "a second YAML document"),
        (HEAD.replace("c:", "é:"), "may hold only A-Z"),
        (HEAD + "  args: &a {b: *a}\n", "no complete anchor"),
        (HEAD + "  sweep: {N: [$N]}\n", "refers to itself"),
        (HEAD + "  args:\n    betas: 0.9, 0.999\n", "c.yaml:5: c.args.betas: write a list as [0.9, 0.999]"),
        (HEAD.replace("op: ", "op:"), "c.yaml:2: put a space after 'op:'"),
        (HEAD + '  description: "\\UFFFFFFFF"\n', "not valid YAML"),
        (HEAD + "  args: {a: [" + "1, " * 300_000 + "]}\n", "over 100,000 nodes"),
        (HEAD + "#" * 2**20, "over 1 MiB"),
        (HEAD + "  args: {a: " + "[" * 50_000, "over 32 levels"),
        (
            HEAD
            + "  args:\n    a0: &a0 [1, 1]\n"
            + "".join(f"    a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(25)),
            "over 100,000 nodes",
        ),
        (HEAD + "  sweep: {" + ", ".join(f"s{n}: [1, 2, 3, 4]" for n in range(30)) + "}\n", "over the limit of 10,000"),
        (HEAD + "  variants: {" + ", ".join(f"v{n}: {{}}" for n in range(1200)) + "}\n", "10,800 checks"),
        (HEAD.replace("[N]", "[100000, 100000]"), "over the limit of 4 GiB; --max-memory raises it"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_file_that_cannot_be_used_is_refused(errors, content, message):
    assert message in errors(content)[0]


def test_max_memory_raises_the_limit(read):
    limit = parse_options(max_memory="400GiB").max_memory
    assert read(HEAD.replace("[N]", "[100000, 100000]"), max_memory=limit)[0].name == "c"


def test_every_error_is_listed_at_once(errors):
    found = errors(
        "a:\n  op: torch.abs\n  inputs:\n    x: {shap: [3]}\n  dtypes: [fp61, bf61]\n  args: {k: 1, k: 2}\n"
        "  reference: nowhere.py:f\nb:\n  op: torch.abs\n  inputs: {x: [N]}\n  backwards: false\n  args: {d: $q}\n"
    )
    assert [int(line.split(":")[1]) for line in found] == [4, 5, 5, 6, 7, 11, 12]


def test_names_are_checked_against_a_file_without_running_it(tmp_path):
    write(
        tmp_path,
        {"k.py": "raise SystemExit\ndef rms_norm(x): ...", "c.yaml": HEAD.replace("torch.abs", "k.py:rms_nrom")},
    )
    with pytest.raises(
        harness.CaseError, match=r"c.yaml:2: c.op: k.py: unknown name 'rms_nrom'; did you mean 'rms_norm'"
    ):
        load([tmp_path], Options.max_memory)


def test_case_names_are_unique_across_files(tmp_path):
    write(tmp_path, {"a.yaml": HEAD, "sub/b.yml": HEAD})
    with pytest.raises(harness.CaseError, match=r"b.yml:1: c: duplicate case name; it is already used at .*a.yaml:1"):
        load([tmp_path], Options.max_memory)
    assert len(load([tmp_path / "a.yaml", tmp_path / "a.yaml"], Options.max_memory)) == 1


def test_check_ids(read):
    (case,) = read(HEAD + "  dtypes: [torch.BFloat16, HALF]\n  devices: [cpu, cuda:1]\n  variants: {fused: {}}\n")
    ids = ["c[fused-bf16-cpu]", "c[fused-bf16-cuda]", "c[fused-bf16-cuda-vs-cpu]"]
    assert [check.id for check in plan(case, Options())] == ids + [id.replace("bf16", "fp16") for id in ids]
    chosen = plan(case, parse_options(dtype="fp32,fp16", device="lazy"))
    assert [check.id for check in chosen] == ["c[fused-fp16-lazy]", "c[fused-fp16-lazy-vs-cpu]"]


def test_a_case_from_python_is_validated_and_immutable():
    with pytest.raises(harness.CaseError, match="did you mean 'inputs'"):
        harness.Case(name="c", op=abs, input={"x": [3]})
    with pytest.raises(ValueError, match="frozen"):
        harness.Case(name="c", op=abs, inputs={"x": [3]}).backward = False


def test_a_known_condition_may_use_a_size_of_only_some_rows(read):
    (case,) = read("c: {op: torch.abs, inputs: {x: $x}, sweep: [{x: [N]}, {x: [K]}], known: {reason: r, where: K > 7}}")
    assert case.known[0].where == ("K > 7",)


def test_merged_inputs_stand_where_their_key_does(tmp_path):
    text = (
        "a: {op: torch.sub, inputs: &two {x: [3], y: [3]}}\nb: {op: torch.addcmul, inputs: {w: [3], <<: *two, x: [1]}}"
    )
    _, merged = load([write(tmp_path, {"c.yaml": text})], 2**30)
    assert [(name, list(spec.shape)) for name, spec in merged.inputs.items()] == [("w", [3]), ("x", [1]), ("y", [3])]
