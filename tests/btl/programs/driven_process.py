"""The far side of `Driven`: it runs the statements that arrive on standard input, and answers on a pipe."""

import ast
import gc
import sys
import traceback
import zlib

import fabric_steps


def serve(answers):
    scope = vars(fabric_steps) | {"gc": gc, "zlib": zlib}
    for line in sys.stdin:
        source, variables = ast.literal_eval(line)
        scope.update(variables)
        statements = ast.parse(source)
        last = statements.body.pop().value if isinstance(statements.body[-1], ast.Expr) else None
        try:
            exec(compile(statements, "<test>", "exec"), scope)
            answer = repr((True, last and eval(compile(ast.Expression(last), "<test>", "eval"), scope)))
        except BaseException as error:
            text = "".join(traceback.format_exception(error))
            answer = repr((False, (type(error).__name__, getattr(error, "status", None), text)))
        print(answer, file=answers, flush=True)


if __name__ == "__main__":
    with open(int(sys.argv[1]), "w") as pipe:
        serve(pipe)
