from google.colab import note


def authenticate_user():
    note("sign in")
