"""What a vector file holds, apart from how it is stored."""

import json
from dataclasses import dataclass
from typing import Any

from steerlens.errors import check_version
from steerlens.sites import DEFAULT_SITE

VERSION = 2  # adds site, pool, chat and fingerprint, whose defaults are true of version 1
MAX_BYTES = 256 * 2**20
TENSOR_FIELDS = ("values", "std")


@dataclass(frozen=True)
class Contents:
    """Vectors as dicts of SteeringVector's fields, and the model's depth if it is known."""

    vectors: list[dict[str, Any]]
    n_layers: int | None = None

    def header(self) -> str:
        """Everything but the tensors, as the JSON that safetensors and GGUF files both carry."""
        skipped = (*TENSOR_FIELDS, "version")
        vectors = [
            {name: value for name, value in fields.items() if name not in skipped}
            for fields in self.vectors
        ]
        return json.dumps({"version": VERSION, "n_layers": self.n_layers, "vectors": vectors})

    @classmethod
    def from_header(cls, header: str) -> "Contents":
        """The fields that `header` wrote. The caller adds the tensors."""
        data = json.loads(header)
        check_version("It", data["version"], VERSION)
        return cls(
            [{"site": DEFAULT_SITE} | fields for fields in data["vectors"]], data["n_layers"]
        )
