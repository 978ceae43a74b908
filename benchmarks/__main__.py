"""Train with burnish and with tuned TRL, one after the other, and compare their speed.

`turns` compares burnish with itself: eight turns as a tree, and as one row for each call. So does `--against general`,
which runs the same job in the fast tier and in the general one.
"""

import argparse
import json
import sys
from dataclasses import asdict, replace
from pathlib import Path

from benchmarks import launch, report, workloads
from benchmarks.records import BenchmarkError, Job, Result

SIDES = {"ours": launch.run_ours, "trl": launch.run_trl, "general": launch.run_general}
SUPERVISED = {"sft": workloads.sft, "dpo": workloads.dpo}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def limit(text: str) -> float | str:
    return text if text == "trl" else float(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workload", choices=["math-step", "long-prompt", "arithmetic", "turns", *SUPERVISED])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--steps", type=positive, help="steps in a run (default 1; sft, dpo: 2; arithmetic: up to 100)")
    parser.add_argument("--seeds", type=positive, help="runs on each side (default 1; for arithmetic, 3)")
    parser.add_argument("--groups", type=positive, help="prompts in a step, in place of the workload's own number")
    parser.add_argument(
        "--questions", type=Path, metavar="FILE", help="GSM8K's JSONL: for math-step and sft train, for dpo solutions"
    )
    parser.add_argument("--trl", type=json.loads, default={}, metavar="JSON", help="for sft and dpo: TRL's settings")
    parser.add_argument("--against", choices=["trl", "general"], default="trl", help="TRL, or our own general tier")
    parser.add_argument("--max-memory", type=limit, metavar="GB | trl", help="our limit; trl is its peak in this run")
    parser.add_argument("--only", choices=list(SIDES), help="run one side alone")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every measurement here")
    arguments = parser.parse_args()
    if arguments.questions and arguments.workload not in ("math-step", *SUPERVISED):
        parser.error("--questions applies to math-step, sft and dpo only")
    if arguments.workload in SUPERVISED and not arguments.questions:
        parser.error(f"{arguments.workload} needs real conversations: pass --questions FILE")
    if arguments.trl and not (arguments.workload in SUPERVISED and isinstance(arguments.trl, dict)):
        parser.error("--trl is a JSON object, for sft and dpo only")
    if arguments.workload == "turns" and (arguments.steps or arguments.seeds or arguments.only):
        parser.error("turns is one step on both of its sides: size it with --groups")
    if "general" in (arguments.against, arguments.only) and arguments.workload not in ("math-step", "long-prompt"):
        parser.error("the general tier is a side of math-step and long-prompt only")
    if arguments.max_memory and arguments.workload == "turns":
        parser.error("turns takes no --max-memory")
    if arguments.max_memory == "trl" and (arguments.only or arguments.against != "trl"):
        parser.error("--max-memory trl needs TRL's side too: give a number of GB")
    if arguments.json and (arguments.json.is_dir() or not arguments.json.parent.is_dir()):
        parser.error("--json must name a file in a folder that exists")
    return arguments


def build_job(workload: str, model: str, steps: int | None, groups: int | None, questions: Path | None) -> Job:
    # The children start in the repository's root, where a relative folder would mean something else.
    model = str(Path(model).resolve()) if Path(model).is_dir() else model
    if workload in SUPERVISED and questions:
        return SUPERVISED[workload](model, steps or 2, questions, *[groups] if groups else [])
    if workload == "math-step":
        return workloads.math_step(model, steps or 1, questions, groups or 8)
    if workload == "long-prompt":
        return workloads.long_prompt(model, steps or 1, groups or 4)
    if workload == "turns":
        return workloads.turns(model, groups or 2)
    return workloads.arithmetic(model, steps or 100, groups or 4)


def compare_turns(job: Job, record: Path | None) -> None:
    setting = launch.probe(job)
    print("Workload: turns", *report.heading(job, setting), sep="\n")
    print(f"Turns: {workloads.TURNS}, with observations of {workloads.OBSERVATION_TOKENS} tokens", flush=True)
    measured = launch.run_turns(job)
    print("", *report.turns(measured), sep="\n")
    if record:
        fields = {"workload": "turns", "model": job.model, "setting": setting, "runs": measured}
        record.write_text(json.dumps(fields, default=asdict, indent=2) + "\n")


def main() -> None:
    arguments = parse_arguments()
    job = build_job(arguments.workload, arguments.model, arguments.steps, arguments.groups, arguments.questions)
    if arguments.workload == "turns":
        return compare_turns(job, arguments.json)
    sides = [arguments.only] if arguments.only else ["ours", arguments.against]
    results: dict[str, list[Result]] = {side: [] for side in sides}
    if "trl" in results:
        launch.install_trl()
    setting = launch.probe(job)
    print(f"Workload: {arguments.workload}", *report.heading(job, setting), sep="\n", flush=True)
    questions = str(arguments.questions or "generated") if arguments.workload in ("math-step", *SUPERVISED) else None
    if questions:
        print(f"Questions: {arguments.questions or 'generated; pass --questions FILE for GSM8K'}", flush=True)

    # The sides take turns, so that a slow spell of the machine falls on both.
    for seed in range(arguments.seeds or (3 if job.held_out else 1)):
        most = None if arguments.max_memory == "trl" else arguments.max_memory
        for side in reversed(sides) if arguments.max_memory == "trl" else sides:
            print(f"Running {side}, seed {seed}", file=sys.stderr)
            results[side].append(result := SIDES[side](replace(job, seed=seed, trl=arguments.trl, max_memory_gb=most)))
            if arguments.max_memory == "trl":
                most = (result.peak_cuda_bytes or result.peak_rss_bytes) / 1e9

    print("", *report.throughput(results, setting, job.method), sep="\n")
    if job.held_out:
        print("", *report.learning(results, job.target), sep="\n")
    if arguments.json:
        record = {"workload": arguments.workload, "model": job.model, "questions": questions, "setting": setting}
        arguments.json.write_text(json.dumps({**record, "runs": results}, default=asdict, indent=2) + "\n")


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(f"error: {error}")
