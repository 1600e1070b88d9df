"""Short, model-written glosses of the Wikidata properties that Re-DocRED gives only as codes."""

_GLOSSES = """6 head of government, 17 country, 19 place of birth, 20 place of death, 22 father,
25 mother, 26 spouse, 27 country of citizenship, 30 continent, 31 type, 35 head of state,
36 capital, 37 official language, 39 position held, 40 child, 50 author, 54 sports team,
57 director, 58 screenwriter, 69 school, 86 composer, 102 political party, 108 employer,
112 founder, 118 league, 123 publisher, 127 owner, 131 region, 136 genre, 137 operator,
140 religion, 150 subdivision, 155 predecessor, 156 successor, 159 headquarters, 161 cast member,
162 producer, 166 award, 170 creator, 171 parent taxon, 172 ethnic group, 175 performer,
176 manufacturer, 178 developer, 179 series, 190 sister city, 194 legislature, 205 basin country,
206 body of water, 241 military branch, 264 record label, 272 production company, 276 location,
279 parent class, 355 subsidiary, 361 larger whole, 364 original language, 400 platform, 403 mouth,
449 original network, 463 group, 488 chairperson, 495 country of origin, 527 part, 551 residence,
569 date of birth, 570 date of death, 571 date of founding, 576 date of dissolution,
577 publication date, 580 start date, 582 end date, 585 date, 607 conflict, 674 character,
676 lyricist, 706 terrain, 710 participant, 737 influence, 740 place of formation,
749 parent organisation, 800 notable work, 807 former parent body, 840 setting, 937 place of work,
1001 jurisdiction, 1056 product, 1198 unemployment rate, 1336 claimant, 1344 event,
1365 forerunner, 1366 replacement, 1376 territory, 1412 language, 1441 work of fiction,
3373 sibling"""

PROPERTIES = {
    f"P{number}": gloss
    for number, gloss in (entry.split(maxsplit=1) for entry in _GLOSSES.split(","))
}
