"""What a vector file holds, apart from how it is stored."""

import json
from dataclasses import dataclass
from typing import Any

from steerlens.errors import check_version
from steerlens.sites import DEFAULT_SITE

# Version 2 added site, pool, chat and fingerprint, whose defaults are true of version 1. In
# version 3, a header lists each fingerprint once, `pool` may be an object, and `site` may be "z",
# with `n_heads`.
VERSION = 3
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
        # The vectors of one extraction share a fingerprint, which can outweigh all their values.
        fingerprints = list(dict.fromkeys(fields["fingerprint"] for fields in vectors))
        for fields in vectors:
            fields["fingerprint"] = fingerprints.index(fields["fingerprint"])
        header = {"version": VERSION, "n_layers": self.n_layers, "vectors": vectors}
        return json.dumps(header | {"fingerprints": fingerprints})

    @classmethod
    def from_header(cls, header: str) -> "Contents":
        """The fields that `header` wrote. The caller adds the tensors."""
        data = json.loads(header)
        check_version("It", data["version"], VERSION)
        if data["version"] >= 3:
            for fields in data["vectors"]:
                fields["fingerprint"] = data["fingerprints"][fields["fingerprint"]]
        return cls(
            [{"site": DEFAULT_SITE} | fields for fields in data["vectors"]], data["n_layers"]
        )
