"""A subject that raises, crashes or hangs costs one row, and the run goes on."""

from support import faults, write

import harness

KERNELS = """
    import ctypes, os, signal, sys, torch

    def fine(x):
        print("chatter")
        os.write(1, b"more chatter")
        assert sys.stdin.read() == "" and torch.get_num_threads() == 1
        return x * 2

    def double(x):
        return x * 2

    def segfault(x):
        if len(x) > 100 and not x.is_meta:
            os.kill(os.getpid(), signal.SIGSEGV)
        return x * 3

    def out_of_memory(x):
        os.kill(os.getpid(), signal.SIGKILL)

    def exits(x):
        os._exit(0)

    def hangs(x):
        ctypes.PyDLL(None).sleep(1000)

    def crashes_in_fp32(x):
        return os.abort() if x.dtype == torch.float32 else x * 2
"""
CASES = """
    c:
      reference: kernels.py:double
      inputs: {x: [N]}
      variants:
        segfault: {op: kernels.py:segfault}
        killed: {op: kernels.py:out_of_memory}
        exits: {op: kernels.py:exits}
        hangs: {op: kernels.py:hangs}
        control: {op: kernels.py:crashes_in_fp32}
        fine: {op: kernels.py:fine}
"""


def test_the_child_is_replaced_and_the_cause_is_named(tmp_path, capsys):
    write(tmp_path, {"kernels.py": KERNELS, "c.yaml": CASES})
    results = harness.run(tmp_path, dtype="bf16", device="cpu", depth="quick", timeout=8)
    segfault, killed, exits, hangs, control, fine = results
    assert killed.reason == "the subject crashed (SIGKILL, perhaps for lack of memory) (on N=7, normal, contiguous)"
    assert (segfault.status, segfault.kind) == ("error", "crash")
    assert segfault.reason == "the subject crashed (SIGSEGV) (on N=130, normal, contiguous)"
    assert "in segfault" in segfault.traceback
    assert ("out", "accuracy") in faults(segfault)
    assert (exits.kind, exits.reason) == ("crash", "the subject crashed (exit code 0) (on N=7, normal, contiguous)")
    assert (hangs.kind, hangs.reason) == ("timeout", "the subject timed out after 8 s (on N=7, normal, contiguous)")
    assert (control.status, control.notes) == ("passed", ["the run in fp32 crashed (SIGABRT)"])
    assert fine.status == "passed"
    assert "more chatter" in capsys.readouterr().out
