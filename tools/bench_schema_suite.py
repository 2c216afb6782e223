"""How many of the JSON Schema Test Suite's schemas are accepted, and which of its instances could be delivered.

Each instance is spelled token by token under the grammar of a `json_schema` reply, and then checked as a reply is.
The suite is at https://github.com/json-schema-org/JSON-Schema-Test-Suite.

python -m tools.bench_schema_suite SUITE/tests/draft2020-12
"""

import json
import sys
from collections import Counter
from pathlib import Path

from axllm import InputError
from axllm.grammar.validation import fits, require_checkable
from tests.support.calls import accepts, constraint

# The suite serves its remote files at the first, and the others are the drafts' own schemas.
REMOTE = ("localhost:1234", '"$ref": "https://json-schema.org', '"$ref": "http://json-schema.org')


def measure(name, group, counts):
    schema = group["schema"]
    try:
        start = constraint("qwen_json", None, tool_choice="auto", json_schema=schema)
        require_checkable(json.dumps(schema))
    except InputError as error:
        if any(address in json.dumps(schema) for address in REMOTE) and "'$ref'" in str(error):
            counts["remote"] += 1
        else:
            counts["refused"] += 1
            print(f"refused: {name}: {error}")
        return
    counts["accepted"] += 1
    for test in group["tests"]:
        delivered = accepts(*start, json.dumps(test["data"], ensure_ascii=False)) and fits(schema, test["data"])
        counts[test["valid"], delivered] += 1
        if delivered != test["valid"]:
            print(f"{'INVALID, DELIVERED' if delivered else 'not writable'}: {name}: {test['description']}")


def main():
    counts = Counter()
    for path in sorted(Path(sys.argv[1]).glob("*.json")):
        for group in json.loads(path.read_text()):
            measure(f"{path.stem}, {group['description']}", group, counts)
    local = counts["accepted"] + counts["refused"]
    print(f"Accepted: {counts['accepted']} of {local} schemas. {counts['remote']} more need a remote file.")
    print(f"Valid instances that can be written: {counts[True, True]} of {counts[True, True] + counts[True, False]}")
    print(f"Invalid instances delivered: {counts[False, True]} of {counts[False, True] + counts[False, False]}")
    return int(counts[False, True] > 0 or counts["accepted"] < 0.9 * local)


if __name__ == "__main__":
    sys.exit(main())
