"""The back ends that one suite runs on, and a look at what each holds."""

import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import fsspec
import pytest

from multimodal_kit import Store
from tests.storage import servers

_CAT = "import sys\nfor path in sys.argv[1:]: sys.stdout.buffer.write(open(path, 'rb').read())"
KEY = bytes(range(32))
LASTING = ["folder", "encrypted folder", "servers", "encrypted servers"]
ALL = ["memory", *LASTING]


def arguments_for(name, folder):
    """What `Store` takes to make a new store of this kind; all of it is JSON."""
    arguments = {"encryption_key": KEY.hex()} if "encrypted" in name else {}
    if "folder" in name:
        arguments["url"] = str(folder / "store")
    elif "servers" in name:
        try:
            s3, database = servers.s3(), servers.postgres().new_database()
        except servers.NotInstalled as reason:
            pytest.skip(str(reason))
        arguments |= {"url": s3.new_url(), "database": database, "storage_options": s3.options}
    return arguments


class Backend:
    def __init__(self, name, folder):
        self.name, self.arguments, self._stores = name, arguments_for(name, folder), []

    def open(self, **options):
        """Another store on the same data, as another process would have."""
        self._stores.append(Store(**self.arguments | options))
        return self._stores[-1]

    async def aclose(self):
        for store in self._stores:
            await store.aclose()

    @property
    def files(self):
        return servers.s3().files if "servers" in self.name else fsspec.filesystem("file")

    def blobs(self):
        # SeaweedFS answers for an emptied folder as if it were a file.
        return [path for path in self.files.find(self.arguments["url"]) if "/blobs/" in path]

    def sql(self, statement):
        if "servers" in self.name:
            import psycopg

            path = "-c search_path=multimodal_kit"
            db = psycopg.connect(self.arguments["database"], autocommit=True, options=path)
        else:
            db = sqlite3.connect(Path(self.arguments["url"], "store.db"), isolation_level=None)
        with closing(db):
            cursor = db.execute(statement)
            return cursor.fetchall() if cursor.description else []

    def raw(self):
        """All that someone with the files, or with a login to both servers, could read."""
        paths = self.blobs() if "servers" in self.name else self.files.find(self.arguments["url"])
        found = [path.encode() for path in paths]
        if "folder" in self.name:
            # Closing a database's file would release this process's locks on it.
            return b"\n".join(
                [*found, subprocess.check_output([sys.executable, "-c", _CAT, *paths])]
            )
        tables = self.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'multimodal_kit'")
        values = [
            v for (table,) in tables for row in self.sql(f"SELECT * FROM {table}") for v in row
        ]
        found += [value if isinstance(value, bytes) else str(value).encode() for value in values]
        return b"\n".join([*found, *map(self.files.cat_file, paths)])


def backend_fixture(names):
    @pytest.fixture(params=names)
    async def backend(request, tmp_path):
        made = Backend(request.param, tmp_path)
        yield made
        await made.aclose()

    return backend


def on(*names):
    """Run a test on these back ends only."""
    return pytest.mark.parametrize("backend", names, indirect=True)
