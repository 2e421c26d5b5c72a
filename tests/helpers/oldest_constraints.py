"""Print pip constraints that pin each dependency to its minimum version in pyproject.toml."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
for requirement in (*project["dependencies"], *project["optional-dependencies"]["docker"]):
    name, minimum_version = re.match(r"([\w-]+)[>=]=([\d.]+)", requirement).groups()
    print(f"{name}=={minimum_version}")
