"""Size limits on input. Anything larger is refused, so that it cannot exhaust memory."""

# The tokenizer needs over a hundred bytes of memory for each character of one document.
MAX_DOCUMENT_CHARACTERS = 32_000_000
# A line or record holds more than its text: other fields, and JSON's escapes.
MAX_RECORD_CHARACTERS = 4 * MAX_DOCUMENT_CHARACTERS
MAX_SPLIT_VALUES = 10_000
