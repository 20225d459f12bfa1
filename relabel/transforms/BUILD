load("//tools:defs.bzl", "relabel_package")

relabel_package(
    name = "transforms",
    deps = [
        "//relabel/episodes",
        "//relabel/goals",
        "//relabel/setups",
    ],
)
