workspace(name = "relabel")

load("//tools:repositories.bzl", "native_rule_sets", "python_environment")

native_rule_sets()

python_environment(name = "python_environment")

register_toolchains("@python_environment//:toolchain")
