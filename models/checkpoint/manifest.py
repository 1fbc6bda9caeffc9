"""Reads the versioned JSON that describes something that we stored."""

from typing import TypeVar

from pydantic import BaseModel, ValidationError

from models.checkpoint.files import parse_json
from models.errors import ModelError

Manifest = TypeVar("Manifest", bound=BaseModel)


def parse_manifest(kind: type[Manifest], text: str, origin: str) -> Manifest:
    fields = parse_json(text, origin)
    if isinstance(fields.get("format"), int) and fields["format"] > kind.model_fields["format"].default:
        raise ModelError(f"{origin} has format {fields['format']}, which needs a newer Farstage")
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        raise ModelError(f"{origin}: {'.'.join(map(str, fault['loc']))}: {fault['msg']}") from None
