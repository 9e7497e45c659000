"""JSON as Triton writes it. Protobuf's own has 64-bit numbers as strings, and leaves zeros out."""

from typing import Any

from google.protobuf.message import Message


def as_json(message: Message) -> dict[str, Any]:
    def convert(field: Any, value: Any) -> Any:
        if field.message_type:
            return as_json(value)
        return field.enum_type.values_by_number[value].name if field.enum_type else value

    plain: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            items = field.message_type.fields_by_name["value"]
            plain[field.name] = {str(key): convert(items, value[key]) for key in sorted(value)}
        elif field.is_repeated:
            plain[field.name] = [convert(field, item) for item in value]
        elif not field.has_presence or message.HasField(field.name):
            plain[field.name] = convert(field, value)
    return plain
