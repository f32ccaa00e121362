"""The parts of the build that pyproject.toml cannot state."""

from pathlib import Path
from tempfile import TemporaryDirectory

from setuptools import find_namespace_packages, setup
from setuptools.command.build_py import build_py

# Every installed name begins with l2sim, so that none clashes with a user's own `models` or `kernels`.
FOLDERS = {
    "l2sim": "l2sim",
    "l2sim_kernels": "kernels",
    "l2sim_models": "models",
    "l2sim_validation": "validation",
}

# Release 0.1.0 wrote compiled code into site-packages/l2sim, and uninstalling it leaves that folder behind.
# Python takes the folder for a namespace package before it asks the finder of an editable install.
CHECKOUT_FINDER = '''\
"""Prefer the checkout of l2sim to a folder of that name that holds no package."""

import sys
from importlib.machinery import PathFinder


class CheckoutFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        return PathFinder.find_spec(name, [*sys.path, {checkout!a}]) if name == "l2sim" else None


sys.meta_path.insert(0, CheckoutFinder)
'''


class BuildPy(build_py):
    """Adds CHECKOUT_FINDER to an editable install."""

    def run(self):
        super().run()
        if self.editable_mode:
            site_packages = Path(self.get_finalized_command("install").install_lib)
            finder = CHECKOUT_FINDER.format(checkout=str(Path(__file__).resolve().parent))
            (site_packages / "l2sim_checkout.py").write_text(finder)
            (site_packages / "l2sim_checkout.pth").write_text("import l2sim_checkout\n")


packages = list(FOLDERS)
for name, folder in FOLDERS.items():
    packages += [f"{name}.{inner}" for inner in find_namespace_packages(folder)]

# A wheel takes all that is in the build folder, so a lasting one would bring back modules that have moved.
with TemporaryDirectory() as build_folder:
    setup(
        packages=packages,
        package_dir=FOLDERS,
        cmdclass={"build_py": BuildPy},
        options={"build": {"build_base": build_folder}},
    )
