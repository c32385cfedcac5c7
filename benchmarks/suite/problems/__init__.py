"""All of the problems, by name. Each kind has some in the tuning half and some held out."""

from benchmarks.suite.problems import convex, images, tables, text

PROBLEMS = {
    problem.name: problem for kind in (convex, tables, images, text) for problem in kind.PROBLEMS
}
