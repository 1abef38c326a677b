"""Functions for labeler.function."""


def length(prompt, completion):
    return len(completion)


def vowels(prompt, completion):
    return sum(letter in "aeiou" for letter in completion)


def is_short(prompt, completion):
    return None if completion == "?" else len(completion) < 3


def words(prompt, completion):
    return "good"
