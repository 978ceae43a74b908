"""What a run starts from: taking over an adapter's settings, and keeping the starting model with the run."""

from collections.abc import Callable
from pathlib import Path

from burnish.config.base import Layer
from burnish.config.stored import stored_layer
from burnish.core.errors import BurnishError
from burnish.language.config import LanguageConfig
from burnish.language.model import adapter_settings, open_files, open_model
from burnish.language.trainer import Trainer
from burnish.models.adapter import StoredAdapter
from burnish.models.files import ModelFiles
from burnish.models.source import Source
from burnish.store import durable, kept
from burnish.store.folder import RunFolder


def taking_over_adapter(
    config: LanguageConfig, files: ModelFiles, with_lora: Callable[[Layer], LanguageConfig]
) -> LanguageConfig:
    """Return a new run's config as if the user had given the settings of its adapter, which also bear on the rate."""
    if (lora := adapter_settings(config, files)) is None:
        return config
    adapted = with_lora(lora)
    return config.model_copy(update={"lora": adapted.lora, "optim": adapted.optim})


def check_same_loaded(files: ModelFiles, folder: RunFolder) -> None:
    """Refuse to resume a run with a loaded model that is not, in every weight, the one that the run has kept."""
    if kept.is_temporary(Path(files.source.path)) and kept.is_kept(folder.base):
        start = StoredAdapter.find(files.name, Source(str(folder.start))) if kept.is_kept(folder.start) else None
        was, now = (each and each.fingerprint for each in (start, files.adapter))
        if was != now or not kept.has_same_weights(folder.base, *files.source.files()):
            raise BurnishError(
                f"The loaded model has other weights than the one with which the run in {folder.path} began. Leave "
                "model out to go on with that one, or start a new run with another `out`."
            )


def check_same_stops(config: LanguageConfig, files: ModelFiles, folder: RunFolder) -> None:
    """Refuse to go on by another method if that would not load the model with the same stop tokens repaired."""
    before = config.model_copy(update={"method": stored_layer(folder).get("method", config.method)})
    if before.traits.imitates == config.traits.imitates:
        return
    was, now = open_files(before).new_rows, files.new_rows
    if differing := was.keys() ^ now.keys():
        raise BurnishError(
            f"method is {config.method!r}, but the run has {before.method!r}. That cannot change, because {files.name} "
            f"was never trained to write {files.tokenizer.decode(min(differing))}, and only one of the two methods "
            "repairs that token. Set it back, or start a new run with this run as its model."
        )


def keep_start(trainer: Trainer, folder: RunFolder, is_new: bool) -> None:
    """Keep a starting model with its run, whose folder must be locked, and have the Trainer read it from there."""
    files = trainer.model.files
    wanted = _to_keep(trainer.config, files, folder)
    for place in (folder.start, folder.base) if is_new else ():
        if kept.is_kept(place) and not any(_is_at(source, place) for source in files.sources):
            durable.remove(place)  # It is left from a start that failed.
    for place, (source, names) in wanted.items():
        if not place.exists():
            kept.keep(source, names, place, _origin(source), has_adapter=folder.start in wanted)
        elif not kept.is_kept(place):
            raise BurnishError(f"The run keeps its starting model in {place}, which is in use. Rename that folder.")
    follow_kept(trainer, folder)
    if kept.is_temporary(loaded := Path(files.sources[0].path)):
        durable.delete(loaded)  # A kill would leave it behind.


def follow_kept(trainer: Trainer, folder: RunFolder) -> None:
    """Have a Trainer read its starting model from where the run keeps it now. A run may be renamed as it trains."""
    config, before = trainer.config, trainer.model
    if (place := kept.kept_model(folder)) is not None and config.kept != (now := {config.model: str(place)}):
        trainer.config = config.model_copy(update={"kept": now})
        trainer.model = open_model(trainer.config)
        if trainer.model.files.fingerprint() != before.files.fingerprint():
            raise BurnishError(
                f"The tokenizer of {config.model} needs a file that was not kept in {place}. Load the model and its "
                "tokenizer in transformers, and give model=(model, tokenizer)."
            )


def bytes_to_keep(config: LanguageConfig, files: ModelFiles, out: Path) -> int:
    """Return the room that `keep_start` would take in a new run folder."""
    total = 0
    for source, names in _to_keep(config, files, RunFolder(out)).values():
        whole = sum((source / name).stat().st_size for name in names)
        total += whole if kept.is_temporary(source) else kept.bytes_to_copy(source, names, out)
    return total


def _to_keep(config: LanguageConfig, files: ModelFiles, run: RunFolder) -> dict[Path, tuple[Path, list[Path]]]:
    """Return, for each folder that a run keeps, the folder that its files come from and their names."""
    adapter = None if files.adapter is None or files.adapter.beside_weights else files.adapter
    wanted = {}
    if files.source.is_folder and (config.lora.rank or adapter or kept.is_temporary(Path(files.source.path))):
        wanted[run.base] = files.source.files()
    if adapter is not None:  # A repository may hold a merged model too.
        source, names = adapter.source.files()
        wanted[run.start] = source, [x for x in names if x.suffix not in kept.WEIGHTS or x.name == adapter.file.name]
    return wanted


def _is_at(source: Source, place: Path) -> bool:
    return source.is_folder and place.samefile(source.path)


def _origin(source: Path) -> str | None:
    """Return the path by which adapters may name a base, or None if burnish itself will delete or replace that."""
    path = Path(kept.public_path(source))
    in_a_run = any(RunFolder(parent).holds_run for parent in path.parents[:2])
    return None if in_a_run or kept.is_temporary(path) else str(path)
