"""The measurements in tests/data/speed, each as a profile on a machine."""

import json
import os
import zipfile
from dataclasses import dataclass
from pathlib import Path

from llamakiln.fitting.workload import Workload, workload_of
from llamakiln.machine.model import Machine
from llamakiln.profiles.profile import Profile

DATA = Path(__file__).parents[3] / "tests" / "data" / "speed"
CARDS = json.loads((DATA / "cards.json").read_text())
_SETTINGS = ("gpu_layers", "cpu_moe_layers", "ubatch", "flash_attention")


@dataclass(frozen=True)
class Measured:
    name: str
    workload: Workload
    depth: int
    on_host: bool
    generation_tps: float | None
    prompt_tps: float | None

    @property
    def source(self) -> str:
        return self.name.rpartition("-")[0]


def sparse_models(folder: Path) -> dict[str, Path]:
    """By model, quant and size. Each is a header, and then a hole where its weights would be."""
    models = {}
    with zipfile.ZipFile(DATA / "headers.zip") as headers:
        for entry in headers.namelist():
            stem = entry.removesuffix(".header")
            models[stem] = path = folder / f"{stem}.gguf"
            path.write_bytes(headers.read(entry))
            os.truncate(path, int(stem.rpartition("-")[2]) * 21 // 20)
    return models


def machine_with(names: list[str], **system: float) -> Machine:
    gpus = [
        {"index": index, "uuid": f"GPU-{index:08}-0000-0000-0000-000000000000", "name": name}
        | CARDS[name]
        for index, name in enumerate(names)
    ]
    usual = {"arch": "aarch64" if "GB10" in names else "x86_64", "cores": 16, "memory_mib": 1 << 19}
    return Machine.model_validate({"system": usual | system, "gpus": gpus, "from_file": True})


def measurements(folder: Path) -> list[Measured]:
    models, found = sparse_models(folder), []
    for row in map(json.loads, (DATA / "rows.jsonl").read_text().splitlines()):
        machine = machine_with(
            row["gpus"],
            cores=row.get("cpu_threads", 16),
            memory_read_gbs=row.get("ram_read_gbs"),
            memory_bandwidth_gbs=row.get("ram_bandwidth_gbs"),
        )
        profile = Profile(
            model=str(models[f"{row['model']}-{row['quant']}-{row['file_bytes']}"]),
            context=row["depth"] + 4096,
            parallel=1,
            batch=4096,
            tensor_split=[1] * len(row["gpus"]),
            cache_type_k=row["cache_type"],
            cache_type_v=row["cache_type"],
            **{key: row[key] for key in _SETTINGS},
        )
        workload = workload_of(profile.settings, machine, None)
        rates = row["generation_tps"], row["prompt_tps"]
        found.append(Measured(row["id"], workload, row["depth"], row["kind"] != "full", *rates))
    return found
