"""Requests of three kinds, whose answers repeat their prompts to different degrees."""

import json
import pydoc_data.topics

_LIBRARY = (
    "The Harwick public library will close for six weeks from the first of February, "
    "while its roof is replaced and a lift is built beside the main stairs. During the "
    "closure, readers can borrow and return books at a van in the market square on "
    "Mondays and Thursdays between ten and four. Loans that fall due in those weeks "
    "are extended until the end of March, and no fines will be charged. The children's "
    "reading hour moves to the church hall in Tanner Street. The head librarian said "
    "that rain had already damaged two hundred volumes of the local history "
    "collection, and that the lift would open the upper floor to wheelchair users for "
    "the first time since the building was finished in 1908."
)
_FUNCTION = """def average_by_city(readings, lowest):
    totals = {}
    counts = {}
    for reading in readings:
        if reading["value"] < lowest:
            continue
        city = reading["city"].strip().lower()
        totals[city] = totals.get(city, 0) + reading["value"]
        counts[city] = counts.get(city, 0) + 1
    return {city: totals[city] / counts[city] for city in totals}
"""
_QUERY = """SELECT c.name, COUNT(o.id) AS orders, SUM(o.amount) AS spent
FROM customers c
JOIN orders o ON o.customer_id = c.id
WHERE o.placed_at >= '2024-01-01' AND c.country = 'NL'
GROUP BY c.name
HAVING COUNT(o.id) > 3
ORDER BY spent DESC;
"""
_SETTINGS = {
    "name": "thumbnails",
    "workers": 4,
    "queue": {"topic": "uploads", "retries": 3, "dead_letters": "uploads-failed"},
    "sizes": [64, 256, 1024],
    "formats": ["webp", "jpeg"],
    "keep_metadata": False,
}


def _manual(topic: str) -> str:
    return " ".join(pydoc_data.topics.topics[topic].replace("*", "").split())[:900]


QUESTIONS = {
    "From a passage": [
        f"{_LIBRARY}\n\nHow can readers get books while the library is closed, and why "
        "is the work needed?",
        f"{_manual('while')}\n\nFrom this text, when does the else clause run, and "
        "what do break and continue do?",
        f"{_manual('global')}\n\nAccording to this text, what does the global "
        "statement mean, and what is not allowed?",
    ],
    "An edit": [
        f"Add type hints to this function:\n```python\n{_FUNCTION}```",
        f"Change the country to BE, and add the customer's email:\n```sql\n{_QUERY}```",
        "Set the workers to 8 and the retries to 5, and return all of the JSON:\n"
        f"```json\n{json.dumps(_SETTINGS, indent=2)}\n```",
    ],
    "A free question": [
        "How do vaccines train the immune system?",
        "Tell me a story about a fox who learns to sail.",
        "What should I think about before buying a used bicycle?",
    ],
}
# With the free questions, these make a batch in which few guesses are right.
MORE_FREE_QUESTIONS = [
    "Why did the Roman Republic end?",
    "Explain how a refrigerator works.",
    "Suggest a plan for learning the piano as an adult.",
    "What causes the seasons?",
    "Describe a busy harbour at dawn.",
]
