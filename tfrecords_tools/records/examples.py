"""The TFRecord framing and `tf.train.Example`, without the seconds that importing TensorFlow costs."""

import functools
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

HEADER_BYTES, FOOTER_BYTES = 12, 4


@functools.cache
def _build_example_class() -> Any:
    """A message with the wire format of `tf.train.Example`; a map is a repeated key and value."""
    kind = descriptor_pb2.FieldDescriptorProto
    optional, repeated = kind.LABEL_OPTIONAL, kind.LABEL_REPEATED
    messages: dict[str, list[tuple[str, int, Any, Any]]] = {
        "Bytes": [("value", 1, repeated, kind.TYPE_BYTES)],
        "Integers": [("value", 1, repeated, kind.TYPE_INT64)],
        "Feature": [("bytes_list", 1, optional, "Bytes"), ("int64_list", 3, optional, "Integers")],
        "Entry": [("key", 1, optional, kind.TYPE_STRING), ("value", 2, optional, "Feature")],
        "Features": [("feature", 1, repeated, "Entry")],
        "Example": [("features", 1, optional, "Features")],
    }
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for field, number, label, type_ in fields:
            typed = {"type_name": type_} if isinstance(type_, str) else {"type": type_}
            message.field.add(name=field, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def encode_example(features: Mapping[str, bytes | Sequence[int]]) -> bytes:
    example = _build_example_class()()
    for name, value in features.items():
        feature = example.features.feature.add(key=name).value
        if isinstance(value, bytes):
            feature.bytes_list.value.append(value)
        else:
            feature.int64_list.value.extend(value)
    return example.SerializeToString()


def decode_example(serialized: bytes) -> dict[str, Sequence[Any]]:
    """Each feature's byte strings or integers."""
    entries = _build_example_class().FromString(serialized).features.feature
    return {entry.key: entry.value.bytes_list.value or entry.value.int64_list.value for entry in entries}


def compute_masked_crc(content: bytes) -> int:
    crc = google_crc32c.value(content)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def write_record(file: IO[bytes], serialized: bytes) -> tuple[int, int, int]:
    """Returns the content's offset, length and checksum."""
    length, crc = struct.pack("<Q", len(serialized)), compute_masked_crc(serialized)
    file.write(length + struct.pack("<I", compute_masked_crc(length)))
    offset = file.tell()
    file.write(serialized)
    file.write(struct.pack("<I", crc))
    return offset, len(serialized), crc


def read_records(file: IO[bytes]) -> Iterator[tuple[bytes, int, int]]:
    """Each record's content, offset and checksum. Raises EOFError where the file is damaged."""
    while header := file.read(HEADER_BYTES):
        offset = file.tell()
        if header[8:] != struct.pack("<I", compute_masked_crc(header[:8])):
            raise EOFError(f"no record header before byte {offset:,}")
        serialized = file.read(struct.unpack("<Q", header[:8])[0])
        crc = compute_masked_crc(serialized)
        if file.read(FOOTER_BYTES) != struct.pack("<I", crc):
            raise EOFError(f"the record at byte {offset:,} is cut short or altered")
        yield serialized, offset, crc
