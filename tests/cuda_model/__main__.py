import cuda_model.installed  # noqa: F401
from hybridcheck.cli import main

main()
