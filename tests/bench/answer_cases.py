"""Conversations about drawn pictures. Each answer is known from the code that draws its picture."""

import io
import re
from dataclasses import dataclass

from PIL import Image, ImageDraw, ImageFont

FOLLOW_UP, FAR_BACK, EDITS = "follow-ups", "pictures back", "edits back"
COMPARISON, SMALL_PRINT = "comparisons", "small print"
KINDS = (FOLLOW_UP, FAR_BACK, EDITS, COMPARISON, SMALL_PRINT)
COLOURS = "red green blue yellow purple orange pink brown black"
SHAPES = "circle square triangle"


@dataclass(frozen=True)
class Upload:
    """The user sends a picture, and a script acknowledges it."""

    picture: bytes


@dataclass(frozen=True)
class Edit:
    """The user asks for a change, and a scripted call to a tool gives this picture."""

    words: str
    picture: bytes


@dataclass(frozen=True)
class Question:
    kind: str
    words: str
    answer: str
    rivals: str = ""
    """Wrong answers that are near at hand, with spaces between."""
    pictures: tuple[bytes, ...] = ()

    def is_right(self, reply):
        """The answer must come before any rival, so that reciting everything earns nothing."""
        options = "|".join(map(re.escape, [self.answer, *self.rivals.split()]))
        first = re.search(rf"(?<![a-z0-9])({options})(?![a-z0-9])", reply.lower())
        return bool(first) and first[1] == self.answer


def _jpeg(image):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=92)
    return file.getvalue()


def page(points, text, paper="white", size=(1600, 1200), heading=None):
    image = Image.new("RGB", size, paper)
    draw, top = ImageDraw.Draw(image), 90
    if heading:
        draw.text((90, top), heading, "black", ImageFont.load_default(110))
        top += 200
    draw.multiline_text((90, top), text, "black", ImageFont.load_default(points), spacing=points)
    return _jpeg(image)


def shape(name, colour, paper="white", caption=""):
    image = Image.new("RGB", (1600, 1200), paper)
    draw = ImageDraw.Draw(image)
    if name == "triangle":
        draw.polygon([(450, 850), (800, 200), (1150, 850)], colour)
    else:
        (draw.ellipse if name == "circle" else draw.rectangle)((470, 190, 1130, 850), colour)
    draw.text((800, 930), caption, "black", ImageFont.load_default(150), "ma")
    return _jpeg(image)


def follow_ups():
    ticket = page(80, "TRAIN TICKET\nFrom Bergen\nTo Oslo\nPlatform 6\nSeat 48", "lightyellow")
    sign = page(110, "LIBRARY\nClosed on Monday\nFloor 3", "lightblue")
    return [
        Question(FOLLOW_UP, "What is the seat number?", "48", "6", (ticket,)),
        Question(FOLLOW_UP, "Which platform?", "6", "48"),
        Upload(shape("triangle", "green", caption="PINE")),
        Question(FOLLOW_UP, "What colour is the triangle?", "green", COLOURS),
        Question(FOLLOW_UP, "Which city does the train leave from?", "bergen", "oslo"),
        Upload(sign),
        Question(FOLLOW_UP, "What word is under the triangle?", "pine", "library ticket"),
        Question(FOLLOW_UP, "On which day is the library closed?", "monday"),
        Question(FOLLOW_UP, "Which city does the train ticket go to?", "oslo", "bergen"),
        Question(FOLLOW_UP, "Which floor is the library on?", "3", "6 48"),
    ]


def far_back():
    """Ten pictures, and a question on each, the oldest last."""
    cards = [
        (page(120, "Locker number\n582"), "What is the locker number?", "582", ""),
        (shape("circle", "purple"), "What colour is the circle?", "purple", COLOURS),
        (page(120, "Wifi password\nwalnut"), "What is the wifi password?", "walnut", ""),
        (page(120, "Dentist on\nThursday"), "On which day is the dentist?", "thursday", ""),
        (shape("square", "orange"), "What colour is the square?", "orange", COLOURS),
        (page(120, "Hotel room\n917"), "What is the hotel room number?", "917", ""),
        (page(120, "The dog's name\nis Biscuit"), "What is the dog's name?", "biscuit", ""),
        (shape("triangle", "red"), "What colour is the triangle?", "red", COLOURS),
        (page(120, "Bus route\n64"), "What is the bus route?", "64", ""),
        (page(120, "Soup of the day\nTomato"), "What is the soup of the day?", "tomato", ""),
    ]
    answers = " ".join(answer for _, _, answer, rivals in cards if not rivals)
    return [
        *(Upload(picture) for picture, *_ in cards),
        *(Question(FAR_BACK, q, answer, rivals or answers) for _, q, answer, rivals in cards[::-1]),
    ]


def edits():
    captions = "sale open fresh"
    return [
        Upload(shape("circle", "red", caption="SALE")),
        Edit("Make the circle blue.", shape("circle", "blue", caption="SALE")),
        Edit("Change the word.", shape("circle", "blue", caption="OPEN")),
        Edit("Try another shape and colour.", shape("triangle", "yellow", caption="OPEN")),
        Edit("Try one more, with a new word.", shape("square", "green", caption="FRESH")),
        Question(EDITS, "What colour is the shape in the last picture?", "green", COLOURS),
        Question(EDITS, "What word is under the square?", "fresh", captions),
        Question(EDITS, "What colour was the circle in the first picture?", "red", COLOURS),
        Question(EDITS, "What word was in the first picture?", "sale", captions),
        Question(EDITS, "What colour was the triangle?", "yellow", COLOURS),
        Question(EDITS, "What word was under the triangle?", "open", captions),
    ]


def comparisons():
    figures = shape("square", "blue"), shape("circle", "yellow")
    prices = page(130, "Kettle\n$35"), page(130, "Toaster\n$80")
    weather = page(120, "Madrid\n31 degrees\nSunny"), page(120, "Dublin\n12 degrees\nRain")
    goods, cities = "kettle toaster", "madrid dublin"
    return [
        [
            Question(COMPARISON, "Of the two shapes, which is yellow?", "circle", SHAPES, figures),
            Question(COMPARISON, "Which shape is in the first picture?", "square", SHAPES),
            Question(
                COMPARISON, "What colour is in the second but not the first?", "yellow", COLOURS
            ),
        ],
        [
            Question(COMPARISON, "Which of the two items costs more?", "toaster", goods, prices),
            Question(COMPARISON, "Which item is cheaper?", "kettle", goods),
            Question(COMPARISON, "What is the lower of the two prices?", "35", "80"),
        ],
        [
            Question(COMPARISON, "Which of the two cities is colder?", "dublin", cities, weather),
            Question(COMPARISON, "Which city is sunny?", "madrid", cities),
            Question(COMPARISON, "What is the higher of the two temperatures?", "31", "12"),
        ],
    ]


def small_print():
    """Type that is 9, 6 and 4 pixels high once the picture is 512 pixels across."""
    label = page(28, "Batch 7731\nMade in Portugal\nKeep below 25 degrees", heading="OLIVE OIL")
    terms = "Invoice number 40962\nCustomer: Helena Marsh\nPayment is due in 45 days"
    invoice = page(40, terms, size=(2480, 3508), heading="INVOICE")
    facts = "Serial number 88143\nWarranty 36 months\nMade in Vietnam"
    plate = page(32, facts, "lightgray", (4032, 3024), "ROUTER")
    return [
        [
            Question(SMALL_PRINT, "What is the batch number?", "7731", "25", (label,)),
            Question(SMALL_PRINT, "In which country was it made?", "portugal"),
            Question(SMALL_PRINT, "Below what temperature must it be kept?", "25", "7731"),
        ],
        [
            Question(SMALL_PRINT, "What is the invoice number?", "40962", "45", (invoice,)),
            Question(SMALL_PRINT, "Who is the customer?", "helena marsh"),
            Question(SMALL_PRINT, "In how many days is payment due?", "45", "40962"),
        ],
        [
            Question(SMALL_PRINT, "What is the serial number?", "88143", "36", (plate,)),
            Question(SMALL_PRINT, "How many months is the warranty?", "36", "88143"),
            Question(SMALL_PRINT, "In which country was it made?", "vietnam"),
        ],
    ]


def conversations():
    return [follow_ups(), far_back(), edits(), *comparisons(), *small_print()]
