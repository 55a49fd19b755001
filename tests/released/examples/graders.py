def check(final_answer, answer):
    return final_answer.strip(" .'\"").lower() == answer
