class Guess:
    def reset(self, task):  # has question, answer, row and seed
        self.secret = task["seed"] % 10
        return "Guess a digit."  # the first message, if the source has no questions

    def step(self, action):
        if not action.isdecimal():
            return {"observation": "A digit, please.", "invalid": True}
        if int(action) == self.secret:
            return {"done": True, "reward": 1}  # from 0 to 1
        return "Higher." if int(action) < self.secret else "Lower."
