"""`python -m multimodal_kit`."""

from multimodal_kit.cli import main

raise SystemExit(main())
