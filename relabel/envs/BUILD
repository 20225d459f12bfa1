load("//tools:defs.bzl", "relabel_package")

relabel_package(
    name = "envs",
    deps = [
        "//relabel/episodes",
        "//relabel/goals",
        "//relabel/setups",
    ],
)
