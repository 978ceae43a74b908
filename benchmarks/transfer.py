"""What sending weights from two ranks to a bf16 replica takes: bytes on disk, seconds and the main process's memory."""

import argparse
import hashlib
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import burnish
from burnish.language import workers

TASKS = [{"prompt": f"Name {count} animals."} for count in range(2, 4)]


def digests(weights: Any, rounds: Callable[[str], bool] = lambda _: False) -> dict[str, str]:
    rounded = ((name, x.bfloat16().float() if rounds(name) and x.ndim > 1 else x) for name, x in weights.items())
    return {name: hashlib.sha256(weight.cpu().numpy().data).hexdigest() for name, weight in rounded}


def showing_its_weights(*arguments: Any, make: Any = workers._sampler_process) -> Any:
    receiver = make(*arguments)
    receiver.digests = lambda: digests(receiver._sampler.engine.policy.weights())
    return receiver


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(trainer: burnish.Trainer, out: Path, steps: int) -> None:
    print(f"The main process's peak before any transfer: {peak_megabytes():.0f} MB")
    for step in range(steps + 1):
        began = time.perf_counter()
        trainer.sample(["Hi"], max_tokens=1)
        seconds, size = time.perf_counter() - began, sum(x.stat().st_size for x in out.glob("**/pieces-*/*"))
        print(f"Version {step}: {seconds:.1f} s, {size / 1e6:.2f} MB in files, peak {peak_megabytes():.0f} MB")
        if step < steps:
            groups = trainer.rollout(TASKS, reward=lambda reply, task: sum(map(ord, reply)) % 17)
            drift = trainer.forward_backward(groups)["drift"]
            print(f"  drift {drift:.2g}, gradient norm {trainer.optim_step()['grad_norm']:.2g}", flush=True)
    (feed,) = trainer.sampler.members
    by_disk = trainer.config.sampler.transfer == "disk"
    expected = digests(trainer.learner.weights(), lambda name: by_disk or ".layers." in name)
    exact = feed.remote.submit("digests")() == expected
    print(f"The replica's weights {'equal' if exact else 'DIFFER FROM'} the learner's, with matrices rounded to bf16.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.transfer", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--transfer", default="disk", choices=["disk", "broadcast"])
    parser.add_argument("--steps", type=int, default=3)
    arguments = parser.parse_args()
    workers._sampler_process = showing_its_weights
    settings: dict[str, Any] = {
        "precision": "bf16",
        "optim": {"lr": 1e-6},
        "rollout": {"group_size": 3, "max_tokens": 6},
        "sampler": {"transfer": arguments.transfer},
        "cluster": {"learners": 2, "samplers": 1},
    }
    with tempfile.TemporaryDirectory() as out, burnish.Trainer(arguments.model, out=out, **settings) as trainer:
        measure(trainer, Path(out), arguments.steps)


if __name__ == "__main__":
    main()
