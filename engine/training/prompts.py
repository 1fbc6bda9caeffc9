"""The built-in prompts: every pairing of a request with a subject. The trunk's replies are the training text."""

import random

from engine.chat.prompts.corpus import Conversation

SUBJECTS = """
acid rain, air travel, ancient Egypt, antibiotics, archaeology, artificial intelligence, astronomy, baking bread,
banking, basketball, bees, bicycles, black holes, board games, Buddhism, budgeting, camping, cancer research, cats,
chess, childhood, climate change, cloud computing, coffee, the Cold War, colour theory, computer networks,
cooking rice, copyright, coral reefs, courage, cryptography, customer service, dance, databases, democracy, deserts,
dinosaurs, DNA, dogs, dreams, earthquakes, electric cars, electricity, the Enlightenment, evolution, exercise,
farming, fashion, film making, fishing, football, forests, free trade, the French Revolution, friendship, gardening,
genetics, geometry, grammar, gravity, Greek myths, grief, happiness, the human brain, human rights, immigration,
the immune system, India, the Industrial Revolution, inflation, insurance, the internet, investing, Italy, Japan,
jazz, job interviews, journalism, leadership, learning a language, libraries, logic, machine learning, marketing,
marriage, Mars, meditation, memory, the Middle Ages, mountains, museums, negotiation, nuclear power, nutrition,
the oceans, online privacy, operating systems, painting, parenting, philosophy, photography, photosynthesis,
the piano, pirates, plastic waste, poetry, poverty, prime numbers, probability, project management, psychology,
public speaking, quantum physics, railways, recycling, remote work, the Renaissance, retirement, rivers, robots,
the Roman Empire, running, sailing, school, science fiction, Shakespeare, sleep, small businesses, smartphones,
social media, software testing, solar power, space travel, statistics, stress, swimming, taxes, tea, teamwork,
theatre, time management, tourism, universities, urban planning, vaccines, video games, the Vikings, volcanoes,
volunteering, war, the weather, whales, winter, wolves
"""
REQUESTS = (
    "Explain {} in detail.",
    "What should a beginner know about {}?",
    "Write an essay about {}.",
    "Write a short story that involves {}.",
    "Tell a bedtime tale inspired by {}.",
    "Why do people care about {}? Give reasons and examples.",
    "Give a brief history of {}.",
    "List some common misunderstandings about {}, and correct them.",
    "Write a blog post on {}.",
    "Draft an email to a colleague proposing a project on {}.",
    "Compare {} with {}.",
    "How is {} connected to {}?",
    "Describe {} as you would to a child.",
    "What are the benefits and the drawbacks of {}?",
    "I have to give a talk on {} next week. How should I prepare?",
    "Write a conversation between two friends who disagree about {}.",
    "How might {} change over the next fifty years?",
    "Write a news report about {}.",
    "Give me step-by-step advice on getting started with {}.",
    "Write a diary entry by someone who has just discovered {}.",
    "Make up a maths word problem about {}, then solve it step by step.",
    "Think carefully about the hardest open question in {}, and reason toward an answer.",
)
TASKS = """
parses a date, merges two sorted lists, counts the words in a file, retries a failed request,
walks a directory tree, validates an email address, implements an LRU cache, finds the shortest path in a graph,
reads a CSV file and sums a column, reverses a linked list, limits the rate of calls, flattens nested JSON,
searches a sorted array, runs jobs in parallel, formats a table, removes duplicates, stores users in a database,
multiplies two matrices, tokenises arithmetic, serves a small REST API, logs errors to a file,
checks for balanced brackets, loads a configuration, hashes a password
"""
LANGUAGES = ("Python", "Python", "Python", "TypeScript", "JavaScript", "Rust", "Go", "Java", "C++", "Bash")
CODE_REQUESTS = (
    "Write a {} function that {}.",
    "Write a {} program that {}, and explain how it works.",
    "Write unit tests for {} code that {}.",
    "My {} code that {} is slow and sometimes wrong. What should I check? Show a good version.",
)
CODE_SHARE = 0.2


def built_in(count: int = 20_000) -> list[Conversation]:
    choose = random.Random(0)
    subjects, tasks = ([item.strip() for item in text.split(",")] for text in (SUBJECTS, TASKS))

    def prompt() -> str:
        if choose.random() < CODE_SHARE:
            return choose.choice(CODE_REQUESTS).format(choose.choice(LANGUAGES), choose.choice(tasks))
        return choose.choice(REQUESTS).format(*choose.sample(subjects, 2))

    return [[{"role": "user", "content": text}] for text in dict.fromkeys(prompt() for _ in range(count))]
