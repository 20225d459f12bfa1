load("//tools:defs.bzl", "relabel_package")

relabel_package(
    name = "setups",
    deps = [
        "//relabel/episodes",
        "//relabel/goals",
    ],
)
