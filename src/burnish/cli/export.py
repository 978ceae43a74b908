"""`burnish export`."""

import argparse
import re
from pathlib import Path

from burnish.core.errors import BurnishError
from burnish.report.findings import merit
from burnish.store.best import export_best
from burnish.store.folder import RunFolder, read_lines

USAGE = (
    "RUN DEST [--step N | --best] [--dtype TYPE] [--adapter]",
    "Copy a run's model to a folder that transformers loads, or its best episodes to a .jsonl file for SFT.",
)
_DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
# Whoever ends DEST like this expects one file of that format. Any other dot, as in qwen2.5-0.5b, is part of a name.
_FILE_ENDINGS = re.compile(
    r"\.(gguf|ggml|safetensors|bin|pt|pth|ckpt|pkl|onnx|npz|h5|keras|tflite|mlpackage|engine|llamafile|nemo"
    r"|zip|tar|tgz|gz|bz2|xz|zst|7z|json|ndjson|csv|tsv|parquet|arrow|xlsx|txt|html)",
    re.IGNORECASE,
)


def export_command(words: list[str]) -> None:
    given = _parser().parse_args(words)
    folder, destination = RunFolder(given.run.expanduser()), given.destination.expanduser().resolve()
    folder.about()
    if given.destination.suffix.lower() == ".jsonl":
        if given.step is not None or given.best or given.dtype or given.adapter:
            raise BurnishError("A .jsonl file gets episodes, not a model. Drop --step, --best, --dtype and --adapter.")
        rows, tasks = export_best(folder, destination, given.min_reward)
        print(f"Exported the best episode of {rows} of {tasks} tasks to {given.destination}")
        return
    if given.min_reward is not None:
        raise BurnishError("--min-reward chooses episodes. Drop it, or name a .jsonl file as DEST.")
    if _FILE_ENDINGS.fullmatch(ending := given.destination.suffix) and not destination.is_dir():
        convert = " llama.cpp's convert_hf_to_gguf.py turns that folder into GGUF." * (ending.lower() == ".gguf")
        raise BurnishError(
            f"burnish cannot write a {ending} file. It exports episodes to a .jsonl file, and a model to a folder of "
            f"safetensors, so name a folder such as {str(given.destination).removesuffix(ending)}-model.{convert}"
        )

    from burnish.build.exporting import export

    step = export(folder, destination, given.step, given.best, given.dtype or "fp32", given.adapter)
    print(f"Exported step {step} to {given.destination}")
    evals = {row["step"]: merit(row) for row in read_lines(folder.evals_file)} if given.best else {}
    if 0 in evals and evals[0] > evals[step]:
        print("It is the best of the trained steps, but the model that the run started from scored better.")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("burnish export", description=USAGE[1])
    parser.add_argument("run", metavar="RUN", type=Path)
    parser.add_argument("destination", metavar="DEST", type=Path)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--step", metavar="N", type=int, help="the checkpoint of this step, in place of the newest")
    which.add_argument("--best", action="store_true", help="the checkpoint with the best evaluation")
    parser.add_argument(
        "--dtype", type=lambda word: _DTYPES.get(word, word), choices=_DTYPES.values(), help="of the weights [fp32]"
    )
    parser.add_argument("--adapter", action="store_true", help="of a LoRA run: the adapter alone, not merged")
    parser.add_argument(
        "--min-reward", metavar="R", type=float, help="of a .jsonl: an episode's least reward [above 0]"
    )
    return parser
