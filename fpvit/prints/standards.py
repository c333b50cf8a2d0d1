"""Lists the prints of ISO 19794-4 and ANSI 381 records, and of ANSI/NIST-ITL transactions.

Records may be of ISO's editions of 2005 and 2011, or ANSI's of 2004. A transaction must be in the
traditional encoding, and its prints are those of its Type-4 and Type-14 records.

The nistitl library falls short here, as tests/prints/test_transactions.py shows. It takes "999:" in
a comment for the start of the image. Its time also grows with the square of the number of fields.
"""

import re
from dataclasses import dataclass

from fpvit.prints import records
from fpvit.prints.records import Cursor, Encoding, Outline, Ppi, StoredPrint, damaged_record
from fpvit.prints.scans import UnusableImage

MAGIC = b"FIR\0"  # An ISO record begins with this, and a transaction with `START`.
_SEGMENTATION = 1
_FAILED = 255
_ISO_ENCODINGS: dict[int, Encoding] = {0: "pixels", 1: "packed"}

START = re.compile(rb"1\.0{1,8}1:\d")
_MAX_RECORDS = 1000
_MAX_FIELDS = 1000
_MAX_TEXT_BYTES = 8 << 20
_BINARY_TYPES = range(3, 9)
_UNREAD_TYPES = {
    **dict.fromkeys((3, 5), "prints at 250 ppi"),
    6: "black-and-white prints",
    7: "images of the sender's own kind",
    10: "photos",
    13: "latent prints",
    15: "palms",
    17: "irises",
    19: "soles",
}
_END, _FIELD, _ROW, _ITEM = b"\x1c", b"\x1d", b"\x1e", b"\x1f"
_LENGTH = re.compile(rb"(\d{1,2})\.0{1,8}1:(\d{1,12})[\x1c\x1d]")
_TAG = re.compile(rb"\d{1,2}\.(\d{1,9}):")
_IMAGE_TAG = re.compile(rb"\x1d\d{1,2}\.0{0,6}999:")


@dataclass(frozen=True)
class Record:
    """A record has a type, text fields by their number, and the bytes of its image."""

    type: int
    fields: dict[int, bytes]
    data: memoryview  # A binary record has no fields, and this is all that follows its length.

    def rows(self, field: int, most: int) -> list[list[bytes]]:
        """Returns the items of each subfield. A field that is absent or empty has none."""
        text = self.fields.get(field, b"")
        if text.rstrip(_ROW).count(_ROW) >= most or text.count(_ITEM) > 200 * most:
            raise UnusableImage(
                f"field {self.type}.{field:03d} has more than the limit of {most:,} entries"
            )
        return [row.split(_ITEM) for row in text.rstrip(_ROW).split(_ROW) if row]

    def number(self, field: int, absent: int | None = None) -> int:
        """Returns the first item of a field as a whole number, or `absent` if there is none."""
        first = re.split(rb"[\x1e\x1f]", self.fields.get(field, b""), maxsplit=1)[0]
        return absent if absent is not None and not first else self.numbers(field, [first], 1)[0]

    def numbers(self, field: int, items: list[bytes], count: int) -> list[int]:
        """Returns the first `count` of a field's items as whole numbers."""
        items = items[:count]
        if len(items) < count or not all(re.fullmatch(rb" *-?\d{1,9} *", item) for item in items):
            raise damaged_record(f"field {self.type}.{field:03d} lacks a number")
        return list(map(int, items))


def iso_prints(data: bytes) -> list[StoredPrint]:
    """Returns the prints of a record. A slap with outlines comes as its fingers."""
    if data[4:8] == b"010\0":
        return _prints_of_first_edition(data)
    # ANSI's later edition states its length in six bytes, and ISO's in four.
    if data[4:8] == b"020\0" and int.from_bytes(data[8:14]) != len(data):
        return _prints_of_2011(data)
    if not re.fullmatch(rb"[ \d]{3}\0", data[4:8]):
        raise damaged_record("it states no version")
    raise UnusableImage(
        f"it is a finger image record of version {data[4:7].decode().strip()}, in a layout that "
        "fpvit does not read. Export it as ISO 19794-4 of 2005 or 2011, or as ANSI 381 of 2004"
    )


def unread_records(data: bytes) -> str:
    """Ends a message by naming a transaction's pictures that are not read as prints, if any."""
    (header,) = records_of(data, ())
    types = {header.numbers(3, row, 1)[0] for row in header.rows(3, _MAX_RECORDS)[1:]}
    found = [f"{kind} (Type-{code})" for code, kind in _UNREAD_TYPES.items() if code in types]
    return f" of Type-4 or Type-14, and fpvit does not read its {', '.join(found)}" if found else ""


def transaction_prints(data: bytes) -> list[StoredPrint]:
    """Returns the prints of a transaction. A slap with outlines comes as its fingers."""
    header, *images = records_of(data, (4, 14))
    prints: list[StoredPrint] = []
    for record in images:
        if record.type == 4:
            prints.append(_type_4(record, header))
        elif record.data:  # The record of an amputated finger has no image.
            prints += records.fingers_of(_type_14(record), _tagged_segments(record))
        records.require_few_prints(len(prints))
    return prints


def records_of(data: bytes, types: tuple[int, ...]) -> list[Record]:
    """Returns the Type-1 record, and then the records of these types in their order."""
    file = Cursor(data)
    found = [_parsed(1, _next_tagged(file, 1), _MAX_TEXT_BYTES)]
    listed = [found[0].numbers(3, row, 2) for row in found[0].rows(3, _MAX_RECORDS)]
    text_left = _MAX_TEXT_BYTES
    for kind, _ in listed[1:]:
        body = file.block().rest if kind in _BINARY_TYPES else _next_tagged(file, kind)
        if kind in types and kind in _BINARY_TYPES:
            found.append(Record(kind, {}, body))
        elif kind in types:
            found.append(_parsed(kind, body, text_left))
            text_left -= len(body) - len(found[-1].data)
    if re.search(rb"[^\0\s\x1a]", file.rest):
        raise damaged_record("it has more records than its header lists")
    return found


def tagged_ppi(record: Record, first_field: int) -> Ppi | None:
    """Returns the resolution from three fields in a row: the unit, and pixels across and down."""
    units, x, y = (record.number(first_field + step, 0) for step in range(3))
    return records.stated_ppi(x, y, 2.54 if units == 2 else 1) if units in (1, 2) else None


def _prints_of_first_edition(data: bytes) -> list[StoredPrint]:
    record = Cursor(data)
    record.take(8)
    body = record.take(record.number(6) - 14)
    # ANSI's header has four more bytes than ISO's, which name a product, and is otherwise the same.
    # Nothing else tells them apart, but only the right reading finds views of the stated lengths.
    try:
        return _views(Cursor(body))
    except UnusableImage as as_iso:
        try:
            return _views(Cursor(body[4:])) or _views(Cursor(body))
        except UnusableImage:
            raise as_iso from None


def _views(record: Cursor) -> list[StoredPrint]:
    # The header counts fingers, and each may have several views, so the length ends the list.
    units, x, y, bits, compression = record.fields("5xB4x2H2B2x")
    prints: list[StoredPrint] = []
    while record.rest:
        view = record.block()
        position, width, height = view.fields("B4x2Hx")
        prints.append(_image(view.rest, position, units, x, y, bits, compression, width, height))
        records.require_few_prints(len(prints))
    return prints


def _prints_of_2011(data: bytes) -> list[StoredPrint]:
    prints = []
    for view in records.representations(data, own_header_bytes=1):
        facts = view.fields("BxB4x2H2Bx2H")
        image = _image(view.take(view.number(4)), *facts)
        prints += records.fingers_of(image, _iso_segments(view))
    return prints


def _image(data: memoryview, *facts: int) -> StoredPrint:
    position, units, x, y, bits, compression, width, height = facts
    ppi = records.stated_ppi(x, y, 2.54 if units == 2 else 1) if units in (1, 2) else None
    encoding = _ISO_ENCODINGS.get(compression, "compressed")
    return StoredPrint(data, encoding, (width, height), bits, ppi, position)


def _iso_segments(extensions: Cursor) -> list[tuple[int, Outline]]:
    """Returns the position and outline of each finger, from the blocks that follow an image."""
    for _ in range(1000):
        if len(extensions.rest) < 4:
            return []
        kind, length = extensions.fields("2H")
        if not kind:  # Some writers pad with zeros.
            return []
        block = Cursor(extensions.take(length - 4))
        if kind == _SEGMENTATION:
            (count,) = block.fields("9xB")
            return [] if count == _FAILED else [_segment(block) for _ in range(count)]
    raise damaged_record("an image has more than the limit of 1,000 extensions")


def _segment(block: Cursor) -> tuple[int, Outline]:
    position, corners = block.fields("BxB")
    values = block.fields(f"{2 * corners}Hx")
    return position, tuple(zip(values[::2], values[1::2], strict=True))


def _next_tagged(file: Cursor, kind: int) -> memoryview:
    """Returns the next record, which must be of this type, without its final separator."""
    start = _LENGTH.match(file.rest)
    if not start or int(start[1]) != kind:
        raise damaged_record(f"a Type-{kind} record is not where its header says")
    body = file.take(int(start[2]))
    if body[-1:] != _END:
        raise damaged_record(f"a Type-{kind} record is not as long as it states")
    return body[:-1]


def _parsed(kind: int, body: memoryview, max_text_bytes: int) -> Record:
    image = _IMAGE_TAG.search(body) if kind == 14 else None
    end, start = image.span() if image else (len(body), len(body))
    if end > max_text_bytes:
        raise UnusableImage(
            f"the file has more than the limit of {_MAX_TEXT_BYTES >> 20} MiB of text"
        )
    texts = bytes(body[:end]).split(_FIELD, _MAX_FIELDS)
    if len(texts) > _MAX_FIELDS:
        raise UnusableImage(f"a record has more than the limit of {_MAX_FIELDS:,} fields")
    fields = {}
    for text in filter(None, texts):
        if not (tag := _TAG.match(text)):
            raise damaged_record(f"a field of a Type-{kind} record has no number")
        fields[int(tag[1])] = text[tag.end() :]
    return Record(kind, fields, body[start:])


def _type_4(record: Record, header: Record) -> StoredPrint:
    body = Cursor(record.data)
    key, position, is_native, width, height, compression = body.fields("BxB5xB2HB")
    # Field 1.012 has the resolution of the images as sent, and 1.011 that of the scanner.
    ppi = _header_ppi(header, 12) or (_header_ppi(header, 11) if is_native else (500, 500))
    position = 0 if position == 255 else position
    encoding: Encoding = "compressed" if compression else "pixels"
    return StoredPrint(body.rest, encoding, (width, height), 8, ppi, position, key=key)


def _header_ppi(header: Record, field: int) -> Ppi | None:
    text = header.fields.get(field, b"").strip()
    if not re.fullmatch(rb"\d{1,3}(\.\d{1,4})?", text):
        return None
    ppi = round(25.4 * float(text))  # The field holds pixels a millimetre.
    return records.stated_ppi(ppi, ppi)


def _type_14(record: Record) -> StoredPrint:
    is_plain = record.fields.get(11, b"").strip().upper() in (b"NONE", b"0")
    return StoredPrint(
        record.data,
        "pixels" if is_plain else "compressed",
        size=(max(record.number(6), 0), max(record.number(7), 0)),
        bits=record.number(12, 8),
        ppi=tagged_ppi(record, 8),
        position=abs(record.number(13, 0)),
        key=record.number(2, 0),
    )


def _tagged_segments(record: Record) -> list[tuple[int, Outline]]:
    """Returns the position and outline of each finger: a polygon if there is one, or a box."""
    segments: list[tuple[int, Outline]] = []
    for row in record.rows(25, records.MAX_SEGMENTS):
        position, corners = record.numbers(25, row, 2)
        values = record.numbers(25, row[2:], 2 * abs(corners))
        segments.append((abs(position), tuple(zip(values[::2], values[1::2], strict=True))))
    outlined = {position for position, _ in segments}
    for row in record.rows(21, records.MAX_SEGMENTS):
        position, left, right, top, bottom = record.numbers(21, row, 5)
        if position not in outlined:
            segments.append((abs(position), ((left, top), (right, bottom))))
    return segments
