"""The prompts from which a model writes calibration text: a template from each kind, filled with a subject."""

import itertools
import random
from collections.abc import Iterator

_TOPICS = (
    "coral reefs; the printing press; compound interest; sleep; plate tectonics; jazz; vaccines; the Silk Road; "
    "solar panels; chess openings; bird migration; inflation; sourdough bread; the Roman senate; black holes; "
    "contract law; marathon training; beekeeping; public transport; photosynthesis; stoic philosophy; monsoons; "
    "film editing; the Ottoman navy; antibiotics; elections; bridges; radio astronomy; folk music; glaciers"
)
_ERRANDS = (
    "moving to a new city; asking for a raise; a delayed parcel; planning a wedding; adopting a dog; a noisy "
    "neighbour; opening a bakery; learning the violin; a missed deadline; saving for a house; a first camping trip; "
    "caring for a parent; a job interview; a leaking tap; hosting twelve guests; a school science fair"
)
_PROGRAMS = (
    "merges overlapping intervals; parses a CSV file with quoted fields; implements an LRU cache; finds the shortest "
    "path in a weighted graph; retries an HTTP request with backoff; counts the words in a large file; checks "
    "balanced brackets; multiplies two sparse matrices; runs jobs on a thread pool; flattens nested JSON; inserts "
    "into a binary search tree; converts dates between time zones; limits the rate of API calls"
)
_LANGUAGES = ("Python", "Python", "JavaScript", "C++", "Rust", "Go", "Java", "TypeScript", "C", "Bash")
_MATHS = (
    "quadratic equations; conditional probability; eigenvalues; integration by parts; modular arithmetic; geometric "
    "series; similar triangles; the chain rule; binomial coefficients; linear regression; logarithms; prime numbers"
)

# kind: (share of the prompts, templates, subjects). {s} is the subject; {a}, {b} and {c} are small numbers.
_KINDS: dict[str, tuple[int, tuple[str, ...], str]] = {
    "chat": (
        5,
        (
            "I need advice about {s}. What should I do first?",
            "Write a short, friendly email about {s}.",
            "Make a checklist and a budget table for {s}.",
            "Write a dialogue between two friends who disagree about {s}.",
            "Give me {a} catchy titles for a blog post on {s}, then rewrite the best one in a formal tone.",
        ),
        _ERRANDS,
    ),
    "prose": (
        6,
        (
            "Write an encyclopedia article about {s}, with names, places and dates.",
            "Write a newspaper report involving {s}, with quotations.",
            "Write the opening of a short story in which {s} matters.",
            "Write a biography of a person who became known for work on {s}.",
            "Write the abstract and introduction of a research paper on {s}.",
        ),
        _TOPICS,
    ),
    "code": (
        5,
        (
            "Write {language} code that {s}.",
            "Write {language} code that {s}, with unit tests.",
            "Show buggy {language} code that {s}, find the bug and fix it.",
            "Write a SQL schema, a YAML configuration and a README for a service that {s}.",
        ),
        _PROGRAMS,
    ),
    "maths": (
        3,
        (
            "Pose a problem on {s} that uses the numbers {a}, {b} and {c}, and solve it step by step.",
            "State and prove a theorem about {s}, using LaTeX.",
            "A tank holds {c} litres, gains {b} litres an hour and leaks {a}. How much is in it after {a} hours? "
            "Then explain {s} with a worked example.",
        ),
        _MATHS,
    ),
    "reasoning": (
        3,
        (
            "Think step by step: what would change if {s} had never existed? Check each step.",
            "Invent a logic puzzle about {s} with {a} clues, and work out the answer.",
            "Name a common belief about {s}, weigh the evidence on each side and reach a conclusion.",
        ),
        _TOPICS,
    ),
    "Chinese": (
        4,
        (
            "请详细介绍{s}，包括历史、人物和重要年份。",
            "写一篇关于{s}的新闻报道。",
            "以{s}为背景写一个短篇故事。",
            "请逐步分析{s}对社会的影响，并给出建议。",
        ),
        "唐代诗歌; 高速铁路; 量子计算; 茶文化; 气候变化; 中医; 电子商务; 文艺复兴; 长江; 足球; 人口老龄化; 火星探测",
    ),
    "Japanese": (
        1,
        ("{s}について詳しく説明してください。", "{s}を題材に短い物語を書いてください。"),
        "江戸時代; 地震; 和食; 人工知能; 鉄道; 俳句; 少子化",
    ),
    "Korean": (
        1,
        ("{s}에 대해 자세히 설명해 주세요.", "{s}에 관한 신문 기사를 써 주세요."),
        "한글; 반도체; 김치; 조선 시대; 환경 보호; 영화 산업",
    ),
    "German": (
        1,
        ("Schreibe einen Lexikonartikel über {s}.", "Schreibe einen Zeitungsbericht über {s}."),
        "die Hanse; Windenergie; das Bauhaus; die Alpen; Mietpreise; Robotik",
    ),
    "French": (
        1,
        ("Rédige un article détaillé sur {s}.", "Écris une courte histoire sur {s}."),
        "les cathédrales; le cinéma; la vigne; les marées; la retraite; l'aviation",
    ),
    "Spanish": (
        1,
        ("Explica con detalle {s}.", "Escribe una noticia sobre {s}."),
        "el imperio inca; la sequía; el flamenco; la energía nuclear; el turismo; la genética",
    ),
    "Portuguese": (
        1,
        ("Explique em detalhe {s}.", "Escreva um conto sobre {s}."),
        "a Amazônia; o café; as navegações; o samba; a saúde pública",
    ),
    "Russian": (
        1,
        ("Подробно расскажи на русском языке на тему: {s}.", "Напиши по-русски новость на тему: {s}."),
        "освоение космоса; Байкал; балет; таблица Менделеева; образование",
    ),
    "Arabic": (
        1,
        ("اشرح بالتفصيل موضوع {s}.", "اكتب مقالاً قصيراً عن {s}."),
        "علم الفلك; نهر النيل; الخط العربي; تحلية المياه; التجارة",
    ),
}


def prompts(seed: int) -> Iterator[tuple[str, str]]:
    """An endless stream of (kind, prompt), in which any few dozen in a row cover every kind."""
    rng = random.Random(seed)
    # Each kind's turns are spaced evenly through the round.
    turns = sorted(((n + 0.5) / share, kind) for kind, (share, _, _) in _KINDS.items() for n in range(share))
    pairs = {}
    for kind, (_, templates, subjects) in _KINDS.items():
        combinations = list(itertools.product(templates, subjects.split("; ")))
        pairs[kind] = itertools.cycle(rng.sample(combinations, len(combinations)))
    for _, kind in itertools.cycle(turns):
        template, subject = next(pairs[kind])
        numbers = {"a": rng.randint(3, 9), "b": rng.randint(10, 99), "c": rng.randint(100, 999)}
        yield kind, template.format(s=subject, language=rng.choice(_LANGUAGES), **numbers)
