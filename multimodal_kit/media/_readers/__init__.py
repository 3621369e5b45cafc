"""The readers that turn each kind of document, apart from PDF, into pages of text.

`_documents` runs them in a worker process. Each has the form `read(data, content) -> str`, and
`content.py` explains that string. To add a format, write such a function, list it in
`_formats.READERS`, and teach `_formats` to recognise the file.
"""
