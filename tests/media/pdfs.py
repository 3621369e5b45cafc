"""PDFs written object by object, for what no library's writer will make."""


def raw_pdf(content, resources="", objects=(), page="", catalog=""):
    """One page of 600 by 800 points. `objects` are numbered from 5.

    Each is its source, or a pair of a stream's dictionary entries and its content.
    """
    bodies = [
        f"<</Type/Catalog/Pages 2 0 R{catalog}>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        "<</Type/Page/Parent 2 0 R/MediaBox[0 0 600 800]/Contents 4 0 R"
        f"/Resources<<{resources}>>{page}>>",
        ("", content),
        *objects,
    ]
    out, offsets = "%PDF-1.7\n", []
    for number, body in enumerate(bodies, 1):
        if isinstance(body, tuple):
            body = f"<<{body[0]}/Length {len(body[1])}>>stream\n{body[1]}\nendstream"
        offsets.append(len(out))
        out += f"{number} 0 obj\n{body}\nendobj\n"
    size, rows = len(bodies) + 1, "".join(f"{at:010} 00000 n \n" for at in offsets)
    table = f"xref\n0 {size}\n0000000000 65535 f \n{rows}trailer<</Size {size}/Root 1 0 R>>"
    return f"{out}{table}\nstartxref\n{len(out)}\n%%EOF".encode("latin-1")
