"""Run a module, as `python -m` does, in a process that has a strict CUDA device."""

import argparse
import runpy
import sys

from strict_cuda import install

parser = argparse.ArgumentParser(prog="python -m strict_cuda", description=__doc__)
parser.add_argument("--mode", choices=["interpret", "trace", "compile"], default="interpret")
parser.add_argument("--capability", type=int, choices=[75, 80, 86, 89, 90], default=90, help="as in sm_90")
parser.add_argument("--memory", type=float, default=4.0, metavar="GB")
parser.add_argument("module")
parser.add_argument("arguments", nargs=argparse.REMAINDER)
given = parser.parse_args()
install(given.mode, given.capability, int(given.memory * 1e9))
sys.argv = [given.module, *given.arguments]
runpy.run_module(given.module, run_name="__main__", alter_sys=True)
