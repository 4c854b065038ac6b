"""Where the suites, schemas, fixtures and `models.yaml` lie."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent

# A wheel carries them inside the package; a checkout keeps them at its top.
DATA_ROOT = _PACKAGE / "data" if (_PACKAGE / "data").is_dir() else _PACKAGE.parents[1]
SUITES = DATA_ROOT / "suites"
SCHEMAS = DATA_ROOT / "schemas"
FIXTURES = DATA_ROOT / "fixtures"
MODELS_FILE = DATA_ROOT / "models.yaml"
