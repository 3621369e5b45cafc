"""Real PostgreSQL, PgBouncer and S3 servers on loopback. `.ci/services` installs them."""

import atexit
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

PASSWORD = "correct-horse-9"
_TOOLS = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "multimodal-kit-tests")


class NotInstalled(Exception):
    pass


def program(name, *folders):
    found = shutil.which(name) or shutil.which(name, path=os.pathsep.join(map(str, folders)))
    if not found:
        raise NotInstalled(f"needs {name}: run .ci/services")
    return found


def free_ports(count):
    """Below the range that clients draw from. SeaweedFS also takes each one plus 10,000."""
    while True:
        ports = random.SystemRandom().sample(range(11_000, 21_000), count)
        with suppress(OSError), ExitStack() as stack:
            for port in [*ports, *(port + 10_000 for port in ports)]:
                stack.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return ports


_made = []


@atexit.register
def remove_all():
    while _made:
        _made.pop().remove()


class Server:
    process = None
    user = None
    stop_signal = signal.SIGTERM

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="test-server-"))
        _made.append(self)

    def start(self):
        log = self.folder / "log"
        with log.open("ab") as file:
            self.process = subprocess.Popen(
                self.command, stdout=file, stderr=file, cwd=self.folder, user=self.user
            )
        deadline = time.monotonic() + 120
        while True:
            try:
                return self.probe()
            except Exception as error:
                if self.process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(log.read_text()[-2000:]) from error
                time.sleep(0.1)

    def stop(self):
        if self.process and self.process.poll() is None:
            self.process.send_signal(self.stop_signal)
            self.process.wait()

    def remove(self):
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)


class Postgres(Server):
    stop_signal = signal.SIGQUIT  # as in a crash: the next start recovers from the log

    def __init__(self, fsync=False):
        initdb = program("initdb", *sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True))
        super().__init__()
        (self.port,) = free_ports(1)
        (self.folder / "password").write_text(PASSWORD)
        if os.geteuid() == 0:  # it refuses to run as root
            self.user = "nobody"
            shutil.chown(self.folder, self.user)
        options = ["-U", "test", "-A", "password", "--pwfile=password", "-E", "UTF8", "--no-sync"]
        subprocess.run(
            [initdb, "-D", "data", "--no-locale", *options],
            check=True,
            capture_output=True,
            cwd=self.folder,
            user=self.user,
        )
        settings = ["listen_addresses=127.0.0.1", "unix_socket_directories=", f"fsync={fsync}"]
        self.command = [Path(initdb).resolve().with_name("postgres"), "-D", "data"]
        self.command += [f"--{setting}" for setting in [f"port={self.port}", *settings]]
        self.start()

    def url(self, name="postgres"):
        return f"postgresql://test:{PASSWORD}@127.0.0.1:{self.port}/{name}"

    def execute(self, sql, url=None):
        import psycopg

        with psycopg.connect(url or self.url(), autocommit=True) as connection:
            connection.execute(sql)

    def probe(self):
        self.execute("SELECT 1")

    def new_database(self):
        name = f"store_{os.urandom(6).hex()}"
        self.execute(f"CREATE DATABASE {name}")
        return self.url(name)


class PgBouncer(Server):
    """In transaction mode, with fewer server connections than a store has clients."""

    stop_signal = signal.SIGKILL

    def __init__(self, behind):
        pgbouncer = program("pgbouncer", "/usr/sbin")
        super().__init__()
        self.behind, (self.port,) = behind, free_ports(1)
        if os.geteuid() == 0:  # it refuses to run as root
            self.user = "nobody"
            shutil.chown(self.folder, self.user)
        (self.folder / "users").write_text(f'"test" "{PASSWORD}"\n')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={behind.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = plain\nauth_file = users\npool_mode = transaction\n"
            "default_pool_size = 2\nserver_round_robin = 1\n"
        )
        self.command = [pgbouncer, "pgbouncer.ini"]
        self.start()

    def probe(self):
        socket.create_connection(("127.0.0.1", self.port)).close()

    def new_database(self):
        return self.behind.new_database().replace(f":{self.behind.port}/", f":{self.port}/")


class S3(Server):
    def __init__(self):
        weed = program("weed", _TOOLS / "seaweedfs" / "bin")
        super().__init__()
        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
        master, volume, filer, port = free_ports(4)
        identity = {
            "name": "test",
            "credentials": [{"accessKey": "test", "secretKey": PASSWORD}],
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        flags = (
            f"-dir={self.folder} -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false"
            f" -master.port={master} -volume.port={volume} -filer.port={filer} -s3 -s3.port={port}"
            " -s3.port.iceberg=0 -s3.config=s3.json -master.volumeSizeLimitMB=512 -volume.max=32"
            " -volume.preStopSeconds=0"
        )
        self.command, self.stop_signal = [weed, "server", *flags.split()], signal.SIGKILL
        self.port = port
        self._ports = [n + more for n in (master, volume, filer, port) for more in (0, 10_000)]
        self.options = {
            "key": "test",
            "secret": PASSWORD,
            "endpoint_url": f"http://127.0.0.1:{port}",
        }
        self.start()

    @property
    def files(self):
        import s3fs

        return s3fs.S3FileSystem(**self.options, use_listings_cache=False)

    def probe(self):
        socket.create_connection(("127.0.0.1", self.port)).close()
        self.files.makedirs("media", exist_ok=True)
        for _ in range(2):  # a new server holds up its second write until it is 15 s old
            self.files.pipe("media/ready", b"yes" * 10_000)

    def remove(self):
        super().remove()
        for port in self._ports:
            for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                path.unlink()

    def new_url(self):
        return f"s3://media/{os.urandom(6).hex()}"


postgres, s3 = cache(Postgres), cache(S3)
"""One of each for the whole run, started on first use."""


@cache
def pgbouncer():
    return PgBouncer(postgres())
