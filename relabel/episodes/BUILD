load("//tools:defs.bzl", "relabel_package")

relabel_package(name = "episodes")
