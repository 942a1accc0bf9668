"""Known text to times: match a loose transcript to a long recording, and write it as rows or as subtitles."""
