"""A small English-German dictionary, the answer key for links, tags and glossaries.

It is model-labelled: a language model wrote it. It has no name and no word that the two languages
spell alike, since such words are what alignment heads are chosen by.
"""

from typing import NamedTuple


class Noun(NamedTuple):
    english: tuple[str, ...]
    """Its forms, the singular first."""
    german: tuple[str, ...]
    other: str
    """A noun that a glossary could ask for in its place."""


def _nouns(table: str) -> list[Noun]:
    rows = (line.split("|") for line in table.strip().splitlines())
    return [Noun(tuple(en.split()), tuple(de.split()), other.strip()) for en, de, other in rows]


NOUNS = _nouns("""
government governments | Regierung Regierungen | Staatsführung
woman women | Frau Frauen | Dame
child children | Kind Kinder Kindern Kindes | Sprössling
city cities | Stadt Städte Städten | Metropole
country countries | Land Landes Länder Ländern | Nation
police | Polizei | Gendarmerie
company companies | Unternehmen Unternehmens | Firma
school schools | Schule Schulen | Lehranstalt
hospital hospitals | Krankenhaus Krankenhauses Krankenhäuser Krankenhäusern | Klinik
money | Geld Geldes | Kapital
decision decisions | Entscheidung Entscheidungen | Beschluss
question questions | Frage Fragen | Erkundigung
report reports | Bericht Berichts Berichtes Berichte Berichten | Gutachten
war wars | Krieg Krieges Kriegs Kriege | Konflikt
world | Welt | Erde
friend friends | Freund Freunde Freunden Freundes | Kamerad
father | Vater Vaters | Papa
mother | Mutter | Mama
daughter daughters | Tochter Töchter | Mädchen
game games | Spiel Spiels Spiele Spielen | Partie
player players | Spieler Spielers Spielern | Sportler
member members | Mitglied Mitglieder Mitgliedern Mitglieds | Teilnehmer
election elections | Wahl Wahlen | Abstimmung
law laws | Gesetz Gesetze Gesetzes Gesetzen | Vorschrift
group groups | Gruppe Gruppen | Verband
street streets | Straße Straßen | Gasse
building buildings | Gebäude Gebäudes Gebäuden | Bauwerk
attack attacks | Angriff Angriffs Angriffe Angriffen | Überfall
investigation investigations | Untersuchung Untersuchungen | Prüfung
agreement agreements | Abkommen Abkommens | Vertrag
story stories | Geschichte Geschichten | Erzählung
victory | Sieg Sieges | Triumph
speech | Rede | Vortrag
door doors | Tür Türen | Pforte
car cars | Auto Autos | Wagen
island islands | Insel Inseln | Eiland
family families | Familie Familien | Verwandtschaft
party parties | Partei Parteien | Fraktion
support | Unterstützung | Hilfe
""")

_OTHER_WORDS = """
year | Jahr Jahres
years | Jahre Jahren
week | Woche
month | Monat Monats
months | Monate Monaten
day | Tag Tages
days | Tage Tagen
night | Nacht
hours | Stunden
people | Menschen Leute
life | Leben Lebens
death | Tod Todes
water | Wasser Wassers
Saturday | Samstag
Sunday | Sonntag
Monday | Montag
Friday | Freitag
Thursday | Donnerstag
said | sagte sagten
know | weiß wissen
think | denke denken glaube
see | sehen
found | gefunden fand fanden
killed | getötet
won | gewonnen gewann gewannen
came | kam kamen
must | muss müssen
can | kann können
new | neue neuen neuer neues
first | erste ersten erster erstes
second | zweite zweiten zweiter zweites
last | letzte letzten letzter letztes
big | große großen großer großes
good | gut gute guten guter gutes
important | wichtig wichtige wichtigen wichtiger
other | andere anderen anderer
many | viele vielen
two | zwei
three | drei
four | vier
five | fünf
very | sehr
always | immer
never | nie niemals
today | heute
now | jetzt
here | hier
not | nicht
but | aber
or | oder
because | weil
between | zwischen
without | ohne
against | gegen
we | wir
I | ich
"""

WORDS: list[tuple[tuple[str, ...], tuple[str, ...]]] = [
    *((noun.english, noun.german) for noun in NOUNS),
    *(
        (tuple(english.split()), tuple(german.split()))
        for english, german in (line.split("|") for line in _OTHER_WORDS.strip().splitlines())
    ),
]
"""The English and the German forms of each word."""
