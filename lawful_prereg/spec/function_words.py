"""English words that name no concept. A lock holds its own copy of the list that it used."""

_LISTED = """
a about above across after again against all almost along already also although always am among an
and another any anyone anything are around as at away be because been before behind being below
beneath beside besides between beyond both but by can cannot could did do does doing done down
during each either else enough even ever every everyone everything except few for from further had
has have having he hence her here hers herself him himself his how however i if in indeed inside
instead into is it its itself just least less many may me might mine more moreover most much must
my myself near neither never nevertheless no nobody none nor not nothing now of off often on once
one only onto or other others otherwise ought our ours ourselves out outside over own per perhaps
quite rather same several shall she should since so some someone something sometimes still such
than that the their theirs them themselves then there therefore these they this those though
through throughout thus till to too toward towards under unless until up upon us very via was we
were what whatever when whenever where whereas wherever whether which while who whoever whom whose
why will with within without would yet you your yours yourself
"""
FUNCTION_WORDS = _LISTED.split()
