"""YAML files of settings, which are built in or the user's own."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from moequant.errors import MoequantError, nearest

_PACKAGE = Path(__file__).parents[1]
_FILE_LIMIT = 64_000  # bytes


class YamlFiles:
    def __init__(self, noun: str, folder: str) -> None:
        """A checkout has the built-in files in `folder`. The wheel carries its last part inside the package."""
        folders = _PACKAGE / Path(folder).name, _PACKAGE.parent / folder
        self.noun = noun
        self.built_in = {path.stem: path for path in sorted(next(filter(Path.is_dir, folders)).glob("*.yaml"))}

    def path(self, name: str | Path) -> Path:
        path = self.built_in.get(str(name), Path(name).expanduser())
        if not path.is_file():
            choices = f"{', '.join(self.built_in)}; did you mean {nearest(str(name), self.built_in)}?"
            raise MoequantError(f"no such {self.noun}: {name} is not a file, and not one of {choices}")
        return path

    def load[Settings](self, name: str | Path, parse: Callable[[Any], Settings]) -> Settings:
        """The file's path is put before any error of `parse`."""
        path = self.path(name)
        if path.stat().st_size > _FILE_LIMIT:
            raise MoequantError(f"{path} is too large to be a {self.noun} (over 64 kB)")
        try:
            if (content := yaml.load(path.read_bytes(), _StrictLoader)) is None:
                raise MoequantError(f"the {self.noun} is empty")
            return parse(content)
        except (yaml.YAMLError, RecursionError, ValueError) as error:
            raise MoequantError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
        except MoequantError as error:
            raise MoequantError(f"{path}: {error}") from error


class _StrictLoader(yaml.SafeLoader):
    """PyYAML lets the last of two equal keys win in silence, and has no error of its own for a bad value."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (LookupError, AttributeError, TypeError, ValueError) as error:  # its readers take a tag on trust
            kind = node.tag.rpartition(":")[2]
            raise MoequantError(f"line {node.start_mark.line + 1}: the value is no valid {kind}") from error

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():  # a tag may call anything a mapping
            if not isinstance(key, yaml.ScalarNode) or key.value == "<<":
                raise MoequantError(f"line {key.start_mark.line + 1}: a key must be a plain name")
            if key.value in seen:
                raise MoequantError(f"line {key.start_mark.line + 1}: `{key.value}` is set twice")
            seen.add(key.value)
        return super().construct_mapping(node, deep)
