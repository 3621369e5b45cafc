"""Keys against signed URLs and base64. Usage: python -m tests.bench.references [tokens|writing]

`tokens` counts a ten-turn image task. `writing` has the real local model write references.
"""

import argparse
import asyncio

from tests.bench import reference_tokens, reference_writing

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["tokens", "writing"], help="by default, both")
    parser.add_argument("--model", help="the local model that writes")
    parser.add_argument("--sets", type=int, default=8, help="of four pictures and four trials")
    parser.add_argument("--style", choices=reference_writing.STYLES, help="by default, each")
    given = parser.parse_args()
    if given.part != "writing":
        asyncio.run(reference_tokens.main())
    if given.part != "tokens":
        asyncio.run(reference_writing.main(given.model, given.sets, given.style))
