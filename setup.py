"""The part of the build that pyproject.toml cannot state: a new build folder for each build."""

from tempfile import TemporaryDirectory

from setuptools import setup

# Every installed name begins with l2sim, so that none clashes with a user's own `models` or `kernels`.
# setuptools finds the packages inside these folders.
FOLDERS = {
    "l2sim": "l2sim",
    "l2sim_kernels": "kernels",
    "l2sim_models": "models",
    "l2sim_validation": "validation",
}

# A wheel takes all that is in the build folder, so a lasting one would bring back modules that have moved.
with TemporaryDirectory() as build_folder:
    setup(package_dir=FOLDERS, options={"build": {"build_base": build_folder}})
