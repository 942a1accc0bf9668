"""The tasks in Whisper's vocabulary, and names for its language codes."""

import re

TASKS = ("transcribe", "translate")
_PAIRS = """
af:afrikaans am:amharic ar:arabic as:assamese az:azerbaijani ba:bashkir be:belarusian bg:bulgarian
bn:bengali bo:tibetan br:breton bs:bosnian ca:catalan ca:valencian cs:czech cy:welsh da:danish de:german
el:greek en:english es:castilian es:spanish et:estonian eu:basque fa:farsi fa:persian fi:finnish
fo:faroese fr:french gl:galician gu:gujarati ha:hausa haw:hawaiian he:hebrew hi:hindi hr:croatian
ht:haitian ht:haitian_creole hu:hungarian hy:armenian id:indonesian is:icelandic it:italian ja:japanese
jw:javanese jw:jv ka:georgian kk:kazakh km:khmer kn:kannada ko:korean la:latin lb:letzeburgesch
lb:luxembourgish ln:lingala lo:lao lt:lithuanian lv:latvian mg:malagasy mi:maori mk:macedonian
ml:malayalam mn:mongolian mr:marathi ms:malay mt:maltese my:burmese my:myanmar ne:nepali nl:dutch
nl:flemish nn:nynorsk no:nb no:norwegian oc:occitan pa:panjabi pa:punjabi pl:polish ps:pashto ps:pushto
pt:portuguese ro:moldavian ro:moldovan ro:romanian ru:russian sa:sanskrit sd:sindhi si:sinhala
si:sinhalese sk:slovak sl:slovenian sn:shona so:somali sq:albanian sr:serbian su:sundanese sv:swedish
sw:swahili ta:tamil te:telugu tg:tajik th:thai tk:turkmen tl:filipino tl:tagalog tr:turkish tt:tatar
uk:ukrainian ur:urdu uz:uzbek vi:vietnamese yi:yiddish yo:yoruba yue:cantonese zh:chinese zh:mandarin
"""
_CODES = {name.replace("_", " "): code for code, name in (pair.split(":") for pair in _PAIRS.split())}


def language_code(language: str) -> str:
    """ "Hindi", "hi", "hi-IN" and "<|hi|>" all give "hi". Whether a model knows the code is its own matter."""
    name = language.strip().strip("<|>").lower()
    name = name if name in _CODES else re.split("[-_]", name)[0]
    return _CODES.get(name, name)
