def measure(call):
    return {"v": [2.0 * u for u in call.rows["u"]]}
