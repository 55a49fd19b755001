from reflectory.api import TEACHER, in_context


def tell_the_teacher(step, requests):
    def told(problem):
        return in_context("{q} It is {answer}.", "answer", problem.answer, q=problem.question)

    return [request.showing(TEACHER, told(request.problem)) for request in requests]
