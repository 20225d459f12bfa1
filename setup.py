"""What pyproject.toml can't say: a wheel holds the binaries but no tests."""

import tempfile

import setuptools
from setuptools.command import build_py


class BuildWithoutTests(build_py.build_py):
  def find_package_modules(self, package, package_dir):
    modules = super().find_package_modules(package, package_dir)
    return [module for module in modules if not module[1].endswith('_test')]


packages = setuptools.find_packages(
  include=['relabel', 'relabel.*'], exclude=['relabel.testing*']
)

# The usual build/ would be the file BUILD on a case-insensitive disk.
with tempfile.TemporaryDirectory() as build_base:
  setuptools.setup(
    packages=[*packages, 'relabel.bin'],
    cmdclass={'build_py': BuildWithoutTests},
    options={'build': {'build_base': build_base}},
  )
