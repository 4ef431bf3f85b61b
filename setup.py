"""Builds MasterAdamW's CPU kernel where there is a compiler. Everything else is in pyproject.toml."""

import runpy

from setuptools import Extension, setup

KERNELS = "lightning_mixedprec/optim/kernels"
build = runpy.run_path(f"{KERNELS}/build.py")

setup(
    ext_modules=[
        Extension(
            f"{KERNELS.replace('/', '.')}.{build['library_stem']()}",
            sources=[f"{KERNELS}/{build['SOURCE'].name}"],
            depends=[f"{KERNELS}/{build['HEADER'].name}"],
            extra_compile_args=build["FLAGS"],
            extra_link_args=build["OPENMP"],
            libraries=["m"],
            optional=True,
        )
    ]
)
