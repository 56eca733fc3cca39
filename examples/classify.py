"""Classify each row of reviews.csv. See README.md."""

from typing import Literal

from pydantic import BaseModel

from celeriac import Celeriac

app = Celeriac("classify")


class Label(BaseModel):
    mood: Literal["happy", "unhappy", "mixed"]
    topic: Literal["product", "delivery", "billing"]


classifier = app.agent("classifier", model="claude-haiku-5-5", system="Classify the review.", output=Label)
