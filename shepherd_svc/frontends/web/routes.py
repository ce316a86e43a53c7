"""Every page and action, with the part that it needs and the grant that it takes."""

from shepherd_svc.frontends.web.pages import chat, keys, lanes, memory, schedules, timeline, usage
from shepherd_svc.frontends.web.visit import Route

ROUTES = (
    Route("GET", "/chat", chat.page, "session", "session", "Chat"),
    Route("GET", "/chat/thread", chat.thread, "session", "session"),
    Route("POST", "/chat/send", chat.send, "session", "session"),
    Route("POST", "/chat/draft", chat.draft, "session", "session"),
    Route("GET", "/lanes", lanes.control_centre, "lanes", "session", "Control centre"),
    Route("GET", "/waiting", lanes.waiting, "lanes", "session"),
    Route("GET", "/lanes/*", lanes.one_lane, "lanes", "session"),
    Route("GET", "/diff/*", lanes.diff, "lanes", "session"),
    Route("POST", "/features", lanes.new_feature, "lanes", "session"),
    Route("POST", "/lanes/*", lanes.act_on_lane, "lanes", "session"),
    Route("POST", "/decisions/*", lanes.answer, "lanes", "session"),
    Route("GET", "/timeline", timeline.page, "lanes", "session", "Timeline"),
    Route("GET", "/next", lanes.next_up, "lanes", "session", "Next up"),
    Route("POST", "/next", lanes.add_item, "lanes", "session"),
    Route("POST", "/next/*", lanes.change_item, "lanes", "session"),
    Route("GET", "/schedules", schedules.page, "schedules", "session", "Schedules"),
    Route("POST", "/schedules/*", schedules.act, "schedules", "session"),
    Route("GET", "/memory", memory.page, "memory", "session", "Memory"),
    Route("POST", "/memory/correct", memory.correct, "memory", "admin"),
    Route("POST", "/memory/forget", memory.forget, "memory", "admin"),
    Route("GET", "/usage", usage.page, "gateway", "metrics", "Usage"),
    Route("GET", "/keys", keys.page, "gateway", "admin", "Keys"),
    Route("POST", "/keys", keys.create, "gateway", "admin"),
    Route("POST", "/keys/change", keys.change, "gateway", "admin"),
    Route("POST", "/keys/revoke", keys.revoke, "gateway", "admin"),
)
