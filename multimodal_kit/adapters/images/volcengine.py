"""Volcengine's request signature for its image service, a relative of AWS Signature Version 4."""

import hmac
from dataclasses import dataclass
from datetime import datetime
from hashlib import sha256
from urllib.parse import urlsplit


@dataclass(frozen=True, repr=False)
class Signer:
    access_key: str
    secret_key: str

    def headers(self, url: str, body: bytes, now: datetime) -> dict[str, str]:
        """For a POST of JSON. The query must be sorted and escaped already; `now` is in UTC."""
        address, moment = urlsplit(url), now.strftime("%Y%m%dT%H%M%SZ")
        digest = sha256(body).hexdigest()
        signed = {
            "content-type": "application/json",
            "host": address.netloc.removesuffix(":443").removesuffix(":80"),
            "x-content-sha256": digest,
            "x-date": moment,
        }
        names, lines = ";".join(signed), "".join(f"{n}:{value}\n" for n, value in signed.items())
        request = "\n".join(("POST", address.path or "/", address.query, lines, names, digest))
        scope = f"{moment[:8]}/cn-north-1/cv/request"
        claim = "\n".join(("HMAC-SHA256", moment, scope, sha256(request.encode()).hexdigest()))
        key = self.secret_key.encode()
        for link in (*scope.split("/"), claim):
            key = hmac.digest(key, link.encode(), "sha256")
        proof = (
            f"Credential={self.access_key}/{scope}, SignedHeaders={names}, Signature={key.hex()}"
        )
        return {**signed, "authorization": f"HMAC-SHA256 {proof}"}
