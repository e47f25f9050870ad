"""Finds the configs that come with the package, and saves a run's config beside its logs."""

import difflib
from pathlib import Path

import yaml
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.cli import SaveConfigCallback
from lightning.pytorch.utilities import rank_zero_info

from lit_rlhf.checkpoints import storage
from lit_rlhf.checkpoints.import_paths import yaml_with_public_paths
from lit_rlhf.core.errors import UsageError
from lit_rlhf.core.redaction import without_secrets


def show_configs(name: str | None = None) -> None:
    """List the shipped configs, each of which `--config NAME` runs from any folder, or print one to start from."""
    if name is not None:
        print(find_shipped_config(name).read_text("utf-8"), end="")
        return
    shipped = _shipped_configs()
    width = max(map(len, shipped))
    for shipped_name, path in shipped.items():
        first_line = path.read_text("utf-8").partition("\n")[0]
        summary = ""
        if first_line.startswith("#"):
            summary = first_line.removeprefix("# ")
        print(f"{shipped_name:{width}}  {summary}")


def find_shipped_config(name: str) -> Path:
    """Return the file of the shipped config with this name."""
    shipped = _shipped_configs()
    if name in shipped:
        return shipped[name]
    advice = "`lit-rlhf configs` lists those."
    similar = difflib.get_close_matches(name.removeprefix("configs/").removesuffix(".yaml"), shipped, n=1)
    if similar:
        advice = f"Did you mean `{similar[0]}`?"
    raise UsageError(f"{name!r} is neither a file nor the name of a shipped config. {advice}")


def _shipped_configs() -> dict[str, Path]:
    """Return the file of each shipped config by its name. Those in subfolders come last."""
    package = Path(__file__).parents[1]
    folder = package / "configs"
    if not folder.is_dir():  # In a checkout, the configs lie beside the package.
        folder = package.parent / "configs"
    paths = sorted(folder.rglob("*.yaml"), key=lambda path: (len(path.parts), path))
    return {path.relative_to(folder).with_suffix("").as_posix(): path for path in paths}


class SaveConfig(SaveConfigCallback):
    """Writes the config without its secrets. An earlier run's config that differs is backed up, as a checkpoint is."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Write nothing yet. During the set-up, this run may still be refused because another one uses the folder."""

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.already_saved:
            return
        self.already_saved = True
        target = self._target(trainer)  # Every rank must get here, since reading `trainer.log_dir` is a collective.
        if not trainer.is_global_zero:
            return
        text = self._text()
        with storage.writing(target):
            if target.is_file() and target.read_text("utf-8") != text:
                backup = storage.back_up(target, None)
                rank_zero_info(f"{target} held another config. It is now {backup}.")
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(text, "utf-8")

    on_validation_start = on_test_start = on_predict_start = on_fit_start

    def _target(self, trainer: Trainer) -> Path:
        """Return the file to write. It is never one of the configs that the command was given."""
        target = storage.as_path(str(trainer.log_dir)) / self.config_filename
        given = [Path(str(config)).resolve() for config in self.config.get("config") or ()]
        if target.resolve() in given:
            return target.with_name(f"{target.stem}.resolved{target.suffix}")
        return target

    def _text(self) -> str:
        text = yaml_with_public_paths(self.parser.dump(self.config, skip_none=False))
        settings = yaml.safe_load(text)
        redacted = without_secrets(settings)
        if redacted == settings:
            return text
        return yaml.safe_dump(redacted, sort_keys=False, allow_unicode=True)
